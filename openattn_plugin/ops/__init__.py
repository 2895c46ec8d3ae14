"""Operators on the queries, keys and values of one layer. They know nothing of models."""
