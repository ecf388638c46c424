"""The `sanity-callbacks` command."""
