"""Watches one step: which torch calls it makes, from which lines, and where their tensors came from."""
