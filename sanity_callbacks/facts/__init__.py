"""What the observed calls show about losses, lookups, placement and values. Knows no rule."""
