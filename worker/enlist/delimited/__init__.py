"""Delimited text files, as people save them, streamed into a table with COPY."""

from enlist.delimited.copying import copy_in, in_thread
from enlist.delimited.loader import load_file
from enlist.delimited.options import LoadOptions, TableName
from enlist.delimited.table import Table, find_table

__all__ = ["LoadOptions", "Table", "TableName", "copy_in", "find_table", "in_thread", "load_file"]
