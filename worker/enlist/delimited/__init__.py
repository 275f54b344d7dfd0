"""Delimited text files, as people save them, streamed into a table with COPY."""

from enlist.delimited.loader import load_file
from enlist.delimited.options import LoadOptions

__all__ = ["LoadOptions", "load_file"]
