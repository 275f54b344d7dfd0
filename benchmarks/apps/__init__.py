"""The order job as each contender's users would write it.

Each module offers `producer()`: an async context manager that yields
`submit(rows)`, which returns once the broker has confirmed every row.
"""
