"""Producers: submitting jobs, and asking after them."""
