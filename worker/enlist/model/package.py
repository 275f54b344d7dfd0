"""A package: its keys, and how a job's parameters become its variables."""

import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PrivateAttr,
    WithJsonSchema,
    model_validator,
)

from enlist.errors import Hopeless, Unknown, suggest
from enlist.model import templates
from enlist.model.fields import (
    Duration,
    Identifier,
    Isolation,
    Model,
    Queue,
    Text,
    Timeout,
    TransactionOption,
    Variable,
    Variables,
    as_list,
)
from enlist.model.task import Mistake, Task, Written
from enlist.values import TYPES, Typed, brief, convert

DEFAULT_TIMEOUT = 3600.0
MAX_RETRY_DELAY = 86400.0


def _type_name(name: str) -> str:
    if name not in TYPES:
        near = {"string": "text", "str": "text", "numeric": "decimal", "datetime": "timestamp"}
        listed = f"Use {', '.join(TYPES[:9])}, or a list such as int[]"
        cure = suggest(near.get(name, name), TYPES, listed)
        raise ValueError(f'is "{name}", which is not a type. {cure}')
    return name


TypeName = Annotated[str, AfterValidator(_type_name), WithJsonSchema({"enum": TYPES})]


class Declaration(Model):
    type: TypeName
    default: Any = None
    """A parameter with a default may be left out; with `default: null` it may also be null."""
    description: Text | None = None

    _is_nullable: bool = PrivateAttr(default=False)

    @model_validator(mode="after")
    def _read_default(self) -> Self:
        if self.has_default:
            try:
                self.default = convert(self.type, self.default)
            except ValueError as error:
                raise ValueError(f"has a default that {error}") from None
        return self

    @property
    def has_default(self) -> bool:
        return "default" in self.model_fields_set

    def read(self, value: Any) -> Any:
        if value is None and not (
            self._is_nullable or self.type == "json" or (self.has_default and self.default is None)
        ):
            raise ValueError('must not be null, unless it is declared with "default: null"')
        return convert(self.type, value)


def _declaration(value: Any) -> Any:
    if not isinstance(value, str | dict | Declaration):
        raise ValueError('needs a type, such as int or "int[]"')
    return {"type": value} if isinstance(value, str) else value


Declared = Annotated[
    Declaration, BeforeValidator(_declaration, json_schema_input_type=Declaration | TypeName)
]


def _attempts(value: Any) -> int | None:
    if value == "unlimited":
        return None
    if not (re.fullmatch(r"[0-9]{1,10}", str(value)) and 0 < int(value) < 2**31):
        raise ValueError('must be a whole number from 1, or "unlimited"')
    return int(value)


def _retry_delay(span: float) -> float:
    if span > MAX_RETRY_DELAY:
        raise ValueError("may be at most 1d. To wait longer, submit a job with a delay")
    return span


class RetryPolicy(Model):
    attempts: Annotated[
        int | None,
        BeforeValidator(_attempts, json_schema_input_type=int | Literal["unlimited"]),
    ] = 7
    delays: Annotated[
        list[Annotated[Duration, AfterValidator(_retry_delay)]],
        Field(min_length=1),
        BeforeValidator(as_list, json_schema_input_type=list[Duration] | Duration),
    ] = [0, 1, 10, 60, 600, 3600]
    """The wait after each failed attempt. The last one repeats."""

    def is_last(self, attempt: int) -> bool:
        return self.attempts is not None and attempt >= self.attempts

    def delay_after(self, attempt: int) -> float:
        return self.delays[min(attempt, len(self.delays)) - 1]


def _cron(text: str) -> str:
    from cronsim import CronSim, CronSimError

    try:
        next(CronSim(text, datetime.now(UTC)))
    except (CronSimError, StopIteration, ValueError) as error:
        why = str(error) or "it never ticks"
        raise ValueError(f'is not a cron line ({why}). Write one like "30 2 * * *"') from None
    return text


def _zone(name: str) -> str:
    try:
        return ZoneInfo(name).key
    except (KeyError, ValueError, OSError):
        raise ValueError(f'is "{name}", not a time zone such as Europe/Berlin') from None


class Schedule(Model):
    cron: Annotated[str, AfterValidator(_cron)]
    timezone: Annotated[str, AfterValidator(_zone)] = "UTC"
    with_: dict[str, Any] = Field(default={}, alias="with")


class Consume(Model):
    queue: Queue
    id: Identifier | None = None
    """The job's id, from $body or $headers. Without it, the AMQP message_id."""
    with_: dict[str, Any] = Field(default={}, alias="with")


class Package(Written):
    """An Enlist package. Its file's stem is its name."""

    description: Text | None = None
    parameters: dict[Variable, Declared] = {}
    variables: dict[Variable, Declared] = {}
    tasks: list[Task] = Field(min_length=1)
    returns: Variables = []
    queue: Queue | None = None
    connection: str | None = None
    timeout: Timeout | None = None
    """For each attempt; 1h by default."""
    parallel: bool = False
    on_error: list[Task] = []
    transaction: TransactionOption = "required"
    isolation: Isolation | None = None
    """serializable by default."""
    retry: RetryPolicy = Field(default_factory=RetryPolicy)
    checkpoints: Literal["never", "if_exists", "always"] = "if_exists"
    schedule: Schedule | None = None
    exclusive: bool | None = None
    """One job at a time, held across its retries. The default when scheduled."""
    consume: Consume | None = None

    # Set by the loader. A Python package's result is its function's, not a mapping of `returns`.
    name: Annotated[str, Field(exclude=True)] = ""
    returns_bare: Annotated[bool, Field(exclude=True)] = False

    @property
    def is_exclusive(self) -> bool:
        return self.schedule is not None if self.exclusive is None else self.exclusive

    def read_parameters(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The given parameters, each as its declared type, checked for completeness."""
        if not given.keys() <= self.parameters.keys():
            name = min(given.keys() - self.parameters.keys())
            cure = suggest(name, self.parameters, f"It takes: {', '.join(self.parameters) or '-'}.")
            raise Unknown(f'Package "{self.name}" has no parameter {brief(name)}. {cure}')
        values = {}
        for name, declared in self.parameters.items():
            try:
                if name in given:
                    values[name] = declared.read(given[name])
                elif not declared.has_default:
                    raise ValueError("is missing; give it, or declare a default")
            except ValueError as error:
                shown = f" is {brief(given[name])}, but" if name in given else ""
                why = f'Parameter "{name}" ({declared.type}){shown} {error}.'
                raise Hopeless("invalid_parameters", why) from None
        return values

    def scheduled_parameters(self, tick: datetime) -> dict[str, Any]:
        """A `date` parameter takes the tick's day where the schedule is, not in UTC."""
        assert self.schedule
        day, given = tick.astimezone(ZoneInfo(self.schedule.timezone)).date(), {}
        for name, template in self.schedule.with_.items():
            is_day = self.parameters[name].type in ("date", "date[]")
            value = Typed("date", day) if is_day else Typed("timestamp", tick)
            given[name] = templates.render(template, lambda _: value)  # noqa: B023
        return self.read_parameters(given)

    def bind(self, given: Mapping[str, Any]) -> dict[str, Typed]:
        """The variables that a run starts with."""
        values = self.read_parameters(given)
        return {
            # Converting a default again copies it, so that no task can change the next job's.
            name: Typed(d.type, values[name] if name in values else convert(d.type, d.default))
            for name, d in (self.parameters | self.variables).items()
        }

    def check_arguments(self, key: str, given: Mapping[str, Any]) -> Iterator[Mistake]:
        """What is wrong with a `with` that calls this package, as far as constants show."""
        for name, template in given.items():
            if name not in self.parameters:
                cure = suggest(name, self.parameters, "Remove it.")
                yield Mistake(key, f'gives "{name}", which "{self.name}" does not take. {cure}')
            elif templates.is_constant(template):
                try:
                    self.parameters[name].read(template)
                except ValueError as error:
                    hint = " A variable is written $name." if str(template)[:1] == ":" else ""
                    yield Mistake(key, f'gives a value for "{name}" that {error}.{hint}')
        for name, declared in self.parameters.items():
            if name not in given and not declared.has_default:
                yield Mistake(key, f'must give "{self.name}" its parameter "{name}" under "with".')

    def result(self, lookup: templates.Lookup) -> Any:
        values = {name: lookup(name).value for name in self.returns}
        return values[self.returns[0]] if self.returns_bare else values or None
