"""What torch's calls mean: losses, lookups, placement, heads, bounds and values."""
