"""Rules on gradients, optimizers and modes."""
