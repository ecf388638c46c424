"""Traces a device-side assert back to a batch, using only what is on the host."""
