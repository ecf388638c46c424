"""The scan of the stored data, and the suspect rows that it finds."""
