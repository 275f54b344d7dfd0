"""Delimited text files, as people save them, streamed into a table with COPY."""

from enlist.delimited.loader import copy_in, load_file
from enlist.delimited.options import LoadOptions, TableName
from enlist.delimited.table import Table, find_table

__all__ = ["LoadOptions", "Table", "TableName", "copy_in", "find_table", "load_file"]
