"""Rules on errors that a particular library raises."""
