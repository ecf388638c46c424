"""Rules on devices, dtypes, shapes and indices."""
