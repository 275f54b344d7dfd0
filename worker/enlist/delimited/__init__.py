"""Delimited text files, as people save them, streamed into a table with COPY."""
