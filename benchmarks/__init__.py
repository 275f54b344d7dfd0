"""Enlist beside its peers, on private servers. Each benchmark prints one table."""
