"""Connections to PostgreSQL, and the `enlist` schema: one file for each of its concerns."""
