"""Choosing blocks at run time, from one call's queries, keys and values. docs/methods.md has the method."""
