"""The audit of one step, the registry of checks, and the one writer of the report."""
