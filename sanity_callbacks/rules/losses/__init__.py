"""Rules on a loss, its prediction and its target."""
