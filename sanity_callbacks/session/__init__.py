"""The session of one run, the base of the callbacks, and which of two audits goes first."""
