"""The explanation of an exception that ends a step or a run."""
