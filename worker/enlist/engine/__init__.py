"""Control flow: which task runs when, in which transaction, and with what outcome.

It imports no driver and knows no kind of task. The database is behind `ports.Journal`.
"""
