"""What the first step required of each tensor of the batch, and the test of other data against that."""
