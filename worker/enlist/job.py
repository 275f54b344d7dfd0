"""A job on the wire: its JSON form, its limits and its digest."""

import hashlib
import re
from dataclasses import dataclass, field
from datetime import datetime
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from typing import Any
from uuid import UUID

import msgspec

from enlist.errors import Hopeless, InputError
from enlist.values import brief, checked_json, convert, from_json

MAX_BODY_BYTES = 8 * 2**20
MAX_NESTING = 64
MAX_ID_BYTES = 255  # what AMQP's message_id holds

# On a queue of another system's messages, this header marks a body that is a job already.
JOB_HEADER = "x-enlist-job"

_EXACT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)


def _canonical_number(number: Decimal) -> msgspec.Raw:
    # jsonb rewrites 1e2 as 100, and a job must keep its digest on the way through it.
    number = number.normalize(_EXACT) if number else Decimal(0)
    return msgspec.Raw(format(number, "f" if abs(number.adjusted()) < 200 else "e").encode())


_canonical = msgspec.json.Encoder(order="sorted", decimal_format=_canonical_number)


@dataclass(slots=True)
class Job:
    """`parameters` are plain JSON values, as sent."""

    id: str
    package: str
    parameters: dict[str, Any]
    scheduled_at: datetime | None = None
    digest: bytes = field(init=False)

    def __post_init__(self) -> None:
        self.digest = _digest(self.package, self.parameters)


def _digest(package: str, parameters: dict[str, Any]) -> bytes:
    # Receipts store this, so its recipe is part of the stored format.
    return hashlib.sha256(_canonical.encode([package, parameters])).digest()[:16]


def digest_of(body: bytes) -> bytes:
    """The digest that a worker will find for what `encode` made."""
    document = from_json(body)
    return _digest(document["package"], document["parameters"])


@dataclass(slots=True)
class Message:
    """What is published. A job has no exchange, and its routing key is its queue."""

    routing_key: str
    body: bytes
    id: str
    exchange: str = ""
    headers: dict[str, Any] | None = None


class Unreadable(Hopeless):
    """A message that cannot become a job, with whatever it revealed of itself."""

    def __init__(self, reason: str, message: str, id: str | None, package: object = None) -> None:
        super().__init__(reason, message)
        self.id = id
        self.package = package if _is_name(package) and isinstance(package, str) else None


def _is_name(text: object) -> bool:
    return isinstance(text, str) and "\0" not in text and 0 < len(text.encode()) <= MAX_ID_BYTES


def read_id(value: object) -> str:
    """An id is text, or an integer taken as its digits."""
    text = str(value) if type(value) is int or isinstance(value, UUID) else value
    if not isinstance(text, str) or not _is_name(text):
        shown = brief(value) if isinstance(value, str) else repr(value)[:80]
        raise ValueError(
            f"the id {shown} must be an integer, or text of 1 to {MAX_ID_BYTES} bytes without NUL"
        )
    return text


def _brackets(body: bytes) -> int:
    return body.count(b"{") + body.count(b"[")


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        inner = (c.values() if type(c) is dict else c for c in level if type(c) in (dict, list))
        level = [item for items in inner for item in items if type(item) in (dict, list)]
        if not level:
            return False
    return True


def read_body(body: bytes) -> Any:
    """A message's JSON, within the limits."""
    if len(body) > MAX_BODY_BYTES:
        raise ValueError(
            f"the body has {len(body):,} bytes and the limit is {MAX_BODY_BYTES:,}; "
            "store the data elsewhere and send its address"
        )
    too_deep = f"the body is nested more than {MAX_NESTING} levels deep; flatten it"
    try:
        document = from_json(body.removeprefix(b"\xef\xbb\xbf"))
    except RecursionError:
        raise ValueError(too_deep) from None
    except (ValueError, ArithmeticError) as error:
        raise ValueError(f"the body is not JSON in UTF-8 ({error})") from None
    # Counting brackets is the quicker test only for a short body.
    if (len(body) > 4096 or _brackets(body) > MAX_NESTING) and _is_too_deep(document):
        raise ValueError(too_deep)
    return document


def decode(body: bytes, message_id: str | None = None) -> Job:
    """Raises `Unreadable` for anything but a well-formed job."""
    try:
        document = read_body(body)
        if type(document) is not dict:
            raise ValueError('the body must be a JSON object with "package" and "parameters"')
    except ValueError as error:
        known_id = message_id if _is_name(message_id) else None
        raise Unreadable("unreadable", str(error), known_id) from None
    package, given = document.get("package"), document.get("id")
    if given is None and not message_id:
        why = 'the job has no id; put "id" in its body, or set the AMQP message_id'
        raise Unreadable("no_id", why, None, package)
    job_id = None
    try:
        job_id = read_id(message_id if given is None else given)
        if not _is_name(package):
            raise ValueError('"package" must be the name of a package')
        parameters = document.get("parameters")
        if parameters is None or parameters == []:  # how PHP and Lua write an empty mapping
            parameters = {}
            if near := document.keys() & {"params", "args", "kwargs", "arguments"}:
                raise ValueError(f'the parameters go under "parameters", not "{min(near)}"')
        if type(parameters) is not dict:
            raise ValueError('"parameters" must be a JSON object of names and values')
        return Job(job_id, str(package), parameters, _tick(document.get("scheduled_at")))
    except ValueError as error:
        raise Unreadable("unreadable", str(error), job_id, package) from None


def _tick(value: object) -> datetime | None:
    try:
        tick: datetime | None = convert("timestamp", value)
    except ValueError as error:
        raise ValueError(f'"scheduled_at" {error}') from None
    return tick


def encode_body(document: object) -> bytes:
    """JSON that a worker would accept. Raises `ValueError` past a limit."""
    body = checked_json(document)
    if len(body) > MAX_BODY_BYTES or _brackets(body) > MAX_NESTING:
        read_body(body)
    return body


def encode(
    job_id: object, package: str, parameters: object, scheduled_at: datetime | None = None
) -> bytes:
    """The body of a job. Raises `InputError` for one that a worker would refuse to read."""
    try:
        if not _is_name(package):
            raise ValueError(f"the package's name must be text of 1 to {MAX_ID_BYTES} bytes")
        if not isinstance(parameters, dict):
            raise ValueError("the parameters must be a dict of names and values")
        document = {"id": read_id(job_id), "package": package, "parameters": parameters}
        return encode_body({**document, "scheduled_at": scheduled_at} if scheduled_at else document)
    except ValueError as error:
        raise InputError(f"Cannot submit {brief(str(package))}: {error}.") from None


def read_queue_name(name: str, limit: int = 200) -> str:
    """The default limit leaves room for the endings of the retry and dead queues."""
    if not re.fullmatch(rf"[A-Za-z0-9 _.:@#,/+-]{{1,{limit}}}", name):
        raise ValueError(f"must be 1 to {limit} ASCII letters, digits, spaces or -_.:@#,/+")
    return name
