"""The audit of the first backward passes and optimizer steps."""
