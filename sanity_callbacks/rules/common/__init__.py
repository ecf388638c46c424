"""Wording and evidence that several rules share."""
