"""Rules on loaders, batches and stored rows."""
