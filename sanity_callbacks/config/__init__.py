"""The options, and how the code, the environment and the config file settle them. Needs no torch."""
