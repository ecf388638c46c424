"""Reads the running program without changing it: frames, names, containers, source, and torch's private API."""
