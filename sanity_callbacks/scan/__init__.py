"""Finds the stored rows that match a predicate. Knows no rule, and needs NumPy, which every framework brings."""
