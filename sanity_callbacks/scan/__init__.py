"""Looks for a bad label in the rows that the first batch did not hold. Needs NumPy, which both frameworks bring."""
