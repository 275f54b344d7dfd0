"""Writes jobs to the outbox on the caller's own connection, whichever library made it.

The statement takes one text value, so a library differs only in how it marks that value.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from enlist.client.batches import Batch
from enlist.errors import InputError
from enlist.values import to_json

NO_SUCH_SCHEMA = "3F000"
ENQUEUE = """
    SELECT count(enlist.enqueue(
        job ->> 0, package, convert_to(job ->> 1, 'UTF8'), make_interval(secs => delay), queue,
        headers))
    FROM jsonb_to_record(CAST(CAST({} AS text) AS jsonb))
         AS batch (package text, delay float8, queue text, headers jsonb, jobs jsonb),
         jsonb_array_elements(jobs) AS job
"""


def _numbered(connection: Any, value: str) -> Any:
    return connection.execute(ENQUEUE.format("$1"), value)


def _psycopg(connection: Any, value: str) -> Any:
    return connection.execute(ENQUEUE.format("%s"), [value])


def _sqlalchemy(connection: Any, value: str) -> Any:
    from sqlalchemy import text

    return connection.execute(text(ENQUEUE.format(":batch")), {"batch": value})


def _django(connection: Any, value: str) -> None:
    with connection.cursor() as cursor:
        _psycopg(cursor, value)


# Each library's adapter, and a method that its connections have and its pools and engines lack.
_DRIVERS: dict[str, tuple[Callable[[Any, str], Any], str]] = {
    "asyncpg": (_numbered, "transaction"),
    "enlist": (_numbered, "transaction"),
    "psycopg": (_psycopg, "execute"),
    "sqlalchemy": (_sqlalchemy, "execute"),
    "django": (_django, "cursor"),
}


@contextmanager
def explained() -> Iterator[None]:
    """Django and SQLAlchemy raise errors of their own, caused by the driver's."""
    try:
        yield
    except Exception as error:
        if NO_SUCH_SCHEMA in (getattr(e, "sqlstate", None) for e in (error, error.__cause__)):
            raise InputError(
                "That connection's database has no Enlist tables. Give a connection to the home "
                "database, or run `enlist migrate` if this is it."
            ) from error
        raise


def enqueue(connection: object, batch: Batch) -> Any:
    """Returns an awaitable if the connection is asynchronous."""
    for kind in type(connection).__mro__:
        driver = _DRIVERS.get(kind.__module__.partition(".")[0])
        if driver and hasattr(connection, driver[1]):
            jobs = [(message.id, message.body.decode()) for message in batch.messages]
            shared = {"package": batch.package, "delay": batch.delay, "queue": batch.queue}
            document = {**shared, "headers": batch.messages[0].headers, "jobs": jobs}
            with explained():
                return driver[0](connection, to_json(document).decode())
    raise InputError(
        f"Cannot submit on a {type(connection).__name__}. Give the connection that holds your "
        "transaction: asyncpg's, psycopg's or Django's, or a SQLAlchemy Connection or Session."
    )
