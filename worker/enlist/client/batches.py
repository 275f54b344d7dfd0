"""Turns rows of parameters into batches of messages, in the caller's thread and with no I/O."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias
from uuid import UUID

from enlist import job as wire
from enlist import tracing
from enlist.errors import InputError
from enlist.values import brief, seconds

BATCH_JOBS = 1000
BATCH_BYTES = 4 * 2**20

Row: TypeAlias = Mapping[str, Any]
Id: TypeAlias = str | int | UUID
IdRule: TypeAlias = str | Callable[[Any], Id] | None


@dataclass(slots=True)
class Batch:
    package: str
    queue: str | None
    delay: float
    messages: list[wire.Message] = field(default_factory=list)


def id_reader(rule: IdRule) -> Callable[[Row], Id | None]:
    """A row's id, from a function of the row or from a pattern such as `order-{order_id}`."""
    if not isinstance(rule, str):
        return rule or (lambda row: None)
    parts = re.split(r"\{(\w+)\}", rule)
    if len(parts) == 1:
        raise InputError(
            f"Each job needs its own id, so {brief(rule)} must name a parameter in braces, "
            'as in "order-{order_id}".'
        )

    def read(row: Row) -> str:
        filled = parts.copy()
        for n in range(1, len(parts), 2):
            if (value := row.get(parts[n])) is None:
                raise InputError(f'The id {brief(rule)} needs a value for "{parts[n]}".')
            filled[n] = str(value)
        return "".join(filled)

    return read


def message(package: str, parameters: object, job_id: object) -> wire.Message:
    """Without an id, the job gets a random one."""
    job_id = os.urandom(16).hex() if job_id is None else job_id
    return wire.Message("", wire.encode(job_id, package, parameters), str(job_id))


def _entry(
    package: str, row: Row, read_id: Callable[[Row], Id | None]
) -> tuple[wire.Message, bytes | None]:
    """A row's message and, if other work may have its id, its digest."""
    # asyncpg's records and SQLAlchemy's mappings are rows too.
    parameters = row if type(row) is dict or not hasattr(row, "keys") else dict(row)
    given = read_id(parameters) if isinstance(parameters, dict) else None
    made = message(package, parameters, given)
    return made, None if given is None else wire.digest_of(made.body)


def prepare(
    package: str, rows: Iterable[Row], rule: IdRule, note: Callable[[str, bytes | None], None]
) -> Iterator[wire.Message]:
    """Each row's message. `note` is told its id and its digest."""
    read_id = id_reader(rule)
    for row in rows:
        made, digest = _entry(package, row, read_id)
        note(made.id, digest)
        yield made


def _empty(package: str, queue: str | None, delay: object) -> Batch:
    try:
        queue = None if queue is None else wire.read_queue_name(queue)
    except ValueError as error:
        raise InputError(f"The queue's name {error}.") from None
    try:
        return Batch(package, queue, 0 if delay is None else seconds(delay))
    except ValueError as error:
        raise InputError(f"The delay {error}.") from None


def single(
    package: str, row: Row | None, job_id: Id | None, queue: str | None, delay: object
) -> tuple[Batch, bytes | None]:
    """A batch of one job, and that job's digest."""
    batch = _empty(package, queue, delay)
    made, digest = _entry(package, {} if row is None else row, lambda _: job_id)
    made.headers = tracing.outgoing_headers()
    batch.messages.append(made)
    return batch, digest


def batches(
    package: str, messages: Iterable[wire.Message], queue: str | None, delay: object
) -> Iterator[Batch]:
    batch, size, headers = _empty(package, queue, delay), 0, tracing.outgoing_headers()
    for each in messages:
        each.headers = headers
        batch.messages.append(each)
        size += len(each.body)
        if len(batch.messages) == BATCH_JOBS or size >= BATCH_BYTES:
            yield batch
            batch, size = _empty(package, queue, delay), 0
    if batch.messages:
        yield batch
