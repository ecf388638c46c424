"""Accounts for the memory that was in use when an allocator refused."""
