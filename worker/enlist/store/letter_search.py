"""Finding dead letters, and moving them between `open`, `replayed` and `discarded`."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from enlist.store.sessions import Session

BATCH_BYTES = 8 * 2**20

_CONDITIONS = {
    "state": "state = {0}",
    "group": "group_id = {0}",
    "package": "package = {0}",
    "reason": "reason = {0}",
    "since": "created_at >= {0}",
    "jobs": "job_id = ANY({0})",
    "letters": "id = ANY({0})",
    "after": "id > {0}",
    "until": "id <= {0}",
    "closed_at": "{0} IN (closed_at, date_trunc('second', closed_at))",
    "search": """(
        strpos(lower(concat_ws(' ', job_id, package, task, reason, error, cause)), lower({0})) > 0
        OR position(convert_to({0}, 'UTF8') IN body) > 0
        OR position(convert_to(nullif(replace({0}, '": ', '":'), {0}), 'UTF8') IN body) > 0)""",
}

# The counting reads only an index; each group's words come from its latest letter.
GROUPS = """
    SELECT g.*, package, task, reason, cause, error FROM (
        SELECT group_id AS "group", count(*), min(created_at) AS first, max(created_at) AS last,
               max(id) AS letter, count(*) OVER () AS groups,
               (sum(count(*)) OVER ())::bigint AS total, max(max(id)) OVER () AS newest
        FROM enlist.dead_letters WHERE {where} GROUP BY 1 ORDER BY 2 DESC, 5 DESC LIMIT {limit:d}
    ) g JOIN enlist.dead_letters ON id = letter ORDER BY count DESC, letter DESC
"""
LATEST = """
    SELECT id AS letter, job_id AS id, state, package, task, reason, error, created_at
    FROM enlist.dead_letters WHERE {where} ORDER BY letter DESC LIMIT {limit:d}
"""
EXTENT = "SELECT count(*), coalesce(max(id), 0) FROM enlist.dead_letters WHERE {where}"
BATCH = """
    WITH chosen AS (
        SELECT id, octet_length(body) + pg_column_size(attempts) AS size FROM enlist.dead_letters
        WHERE {where} ORDER BY id LIMIT {limit:d} {lock}
    ), fitting AS (SELECT id, sum(size) OVER (ORDER BY id) - size AS before FROM chosen)
    SELECT id, d.state, job_id, d.digest, d.package, task, reason, error, group_id, exchange,
           routing_key, body, properties, job, created_at, closed_at, replayed_as, edited,
           {attempts}, r.state, r.digest,
           (SELECT bool_or(state = 'failed') FROM enlist.checkpoints WHERE job_id = d.job_id)
    FROM enlist.dead_letters d LEFT JOIN enlist.receipts r USING (job_id)
    WHERE id = ANY (ARRAY(SELECT id FROM fitting WHERE before < {size:d})) ORDER BY id
"""
# Everyone locks letters in the order of their ids, so two people never deadlock.
MOVE = """
    WITH moved AS (
        UPDATE enlist.dead_letters
        SET state = '{state}', closed_at = CASE WHEN '{state}' <> 'open' THEN now() END
        WHERE id = ANY (ARRAY(
            SELECT id FROM enlist.dead_letters WHERE {where} ORDER BY id FOR UPDATE)) RETURNING 1)
    SELECT count(*), now() FROM moved
"""
WOULD_MOVE = "SELECT count(*), now() FROM enlist.dead_letters WHERE {where}"


@dataclass(frozen=True)
class Selection:
    """Letters that meet every condition that is set. With no `state`, closed ones as well."""

    state: str | None = "open"
    group: str | None = None
    package: str | None = None
    reason: str | None = None
    since: datetime | None = None
    search: str | None = None
    jobs: Sequence[str] = ()
    letters: Sequence[int] = ()
    after: int | None = None
    until: int | None = None
    closed_at: datetime | None = None

    def where(self) -> tuple[str, list[Any]]:
        given = {name: value for name, value in vars(self).items() if value not in (None, (), [])}
        conditions = [_CONDITIONS[name].format(f"${n}") for n, name in enumerate(given, 1)]
        return " AND ".join(conditions) or "true", list(given.values())


@dataclass(slots=True)
class Letter:
    """A stored letter, and what stands under its job's id now."""

    id: int
    state: str
    job_id: str | None
    digest: bytes | None
    package: str | None
    task: str | None
    reason: str
    error: str
    group: str
    exchange: str
    routing_key: str
    body: bytes
    properties: str
    job: bytes | None
    created_at: datetime
    closed_at: datetime | None
    replayed_as: str | None
    edited: bytes | None
    attempts: str
    receipt_state: str | None
    receipt_digest: bytes | None
    has_failure_checkpoint: bool | None  # None if the job's id has no checkpoint at all

    @property
    def owns_receipt(self) -> bool:
        return self.receipt_state == "dead" and self.receipt_digest == self.digest

    @property
    def has_checkpoints(self) -> bool:
        return self.owns_receipt and self.has_failure_checkpoint is not None


async def _rows(db: Session, query: str, selection: Selection, **parts: Any) -> list[Any]:
    where, values = selection.where()
    rows: list[Any] = await db.fetch(query.format(where=where, **parts), *values)
    return rows


async def groups(db: Session, selection: Selection, limit: int) -> list[dict[str, Any]]:
    """The largest groups. Each also tells of all: how many `groups`, their `total` and `newest`."""
    return [dict(row) for row in await _rows(db, GROUPS, selection, limit=limit)]


async def latest(db: Session, selection: Selection, limit: int) -> list[dict[str, Any]]:
    return [dict(row) for row in await _rows(db, LATEST, selection, limit=limit)]


async def extent(db: Session, selection: Selection) -> tuple[int, int]:
    """How many letters there are, and the highest id among them."""
    [(count, highest)] = await _rows(db, EXTENT, selection)
    return count, highest


async def batch(
    db: Session, selection: Selection, limit: int, *, lock: bool = False, attempts: bool = True
) -> list[Letter]:
    """The oldest letters, up to a number and about `BATCH_BYTES`."""
    parts = {"lock": "FOR UPDATE" * lock, "attempts": "d.attempts" if attempts else "'[]'"}
    rows = await _rows(db, BATCH, selection, limit=limit, size=BATCH_BYTES, **parts)
    return [Letter(*row) for row in rows]


async def move(
    db: Session, selection: Selection, state: Literal["open", "discarded"], dry_run: bool
) -> tuple[int, datetime]:
    """How many moved, and the `closed_at` that they share, by which an undo finds them."""
    [(count, now)] = await _rows(db, WOULD_MOVE if dry_run else MOVE, selection, state=state)
    return count, now
