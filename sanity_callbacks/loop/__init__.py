"""The adapter for loops that no framework runs."""
