"""Packages: their model, their loader and their checks. Nothing here needs a server."""
