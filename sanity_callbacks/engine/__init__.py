"""Runs the checks of one run at their moments, and passes their findings on."""
