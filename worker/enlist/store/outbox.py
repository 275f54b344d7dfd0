"""The outbox: messages that are sent only if the transaction that wrote them commits."""

from dataclasses import dataclass

from enlist.job import Message
from enlist.store.sessions import Session
from enlist.values import from_json, to_json


def insert(values: str) -> str:
    """The statement that adds a row, around the SQL expressions for these columns."""
    return f"""
        INSERT INTO enlist.outbox
            (due_at, message_id, package, exchange, routing_key, body, headers, sender)
        VALUES ({values})"""


ADD = insert("clock_timestamp() + make_interval(secs => $1), $2, $3, $4, $5, $6, $7, $8")

# A job's messages wait until all its databases have committed, or a follow-up could miss its work.
_IS_DUE = """
    due_at <= now() AND NOT EXISTS (SELECT FROM enlist.decisions WHERE job_id = outbox.sender)
"""
ANY_DUE = f"SELECT EXISTS (SELECT FROM enlist.outbox WHERE {_IS_DUE} ORDER BY due_at)"
TAKE = f"""
    WITH due AS (
        SELECT id, due_at, octet_length(body) AS size FROM enlist.outbox WHERE {_IS_DUE}
        ORDER BY due_at LIMIT $1 FOR UPDATE SKIP LOCKED
    ), fitting AS (
        SELECT id, sum(size) OVER (ORDER BY due_at, id) - size AS before FROM due)
    SELECT id, package, failures, sender, message_id, exchange, body, headers, coalesce(
        routing_key, (SELECT queue FROM enlist.routes WHERE package = outbox.package), $3)
    FROM enlist.outbox WHERE id = ANY (ARRAY(SELECT id FROM fitting WHERE before < $2))
    ORDER BY due_at, id
"""
PUT_OFF = """
    UPDATE enlist.outbox SET failures = failures + 1, due_at = now() + make_interval(secs => $2)
    WHERE id = $1
"""
ROUTE = """
    INSERT INTO enlist.routes SELECT * FROM unnest($1::text[], $2::text[]) ORDER BY 1
    ON CONFLICT (package) DO UPDATE SET queue = excluded.queue
"""


@dataclass(slots=True)
class Row:
    id: int
    package: str | None
    failures: int
    sender: str | None
    message: Message


async def add(
    db: Session, message: Message, package: str | None, delay: float = 0, sender: str | None = None
) -> None:
    """`package` is given if the message is a job."""
    headers = to_json(message.headers).decode() if message.headers else None
    destination = message.exchange, message.routing_key
    await db.execute(ADD, delay, message.id, package, *destination, message.body, headers, sender)


async def any_due(db: Session) -> bool:
    return bool(await db.fetchval(ANY_DUE))


async def take(db: Session, rows: int, size: int, default_queue: str) -> list[Row]:
    """Lock due rows that no other relay holds, up to a number and about a size in bytes."""
    return [
        Row(*own, Message(key, body, message_id, exchange, headers and from_json(headers)))  # type: ignore[call-arg]
        for *own, message_id, exchange, body, headers, key in await db.fetch(
            TAKE, rows, size, default_queue
        )
    ]


async def delete(db: Session, ids: list[int]) -> None:
    await db.execute("DELETE FROM enlist.outbox WHERE id = ANY($1)", ids)


async def put_off(db: Session, row: Row, delay: float) -> None:
    await db.execute(PUT_OFF, row.id, delay)


async def route(db: Session, queues: dict[str, str]) -> None:
    """Record each package's queue, so that any worker can relay a job that names none."""
    await db.execute(ROUTE, list(queues), list(queues.values()))


async def any_unsent(db: Session) -> bool:
    """Whether a row is due, or has only been put off."""
    return bool(
        await db.fetchval(
            "SELECT EXISTS (SELECT FROM enlist.outbox WHERE due_at <= now() OR failures > 0)"
        )
    )
