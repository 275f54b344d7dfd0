"""The kinds of value that keys take. A `ValueError` here continues a sentence about the key."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, WithJsonSchema

from enlist import sql
from enlist.job import read_queue_name
from enlist.model import templates
from enlist.model.yaml import Folded
from enlist.values import seconds

BUILT_IN = ("job_id", "attempt", "scheduled_at", "error", "error_task")
ANY_SCALAR = WithJsonSchema({"type": ["string", "number", "boolean"]})
_HAVE_PARAMETERS = {"function", "procedure", "prepare"}  # in these, $1 is their own


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, defer_build=True)


def check_sql(text: Any, is_expression: bool = False) -> Any:
    if not isinstance(text, str):
        return text
    if not (statements := sql.parse(text)):
        raise ValueError("holds no SQL")
    if isinstance(text, Folded):
        comments = {token.text.strip() for token in sql.tokens(text) if token.kind == "comment"}
        if any(comment[:2] == "--" and comment not in text.source for comment in comments):
            raise ValueError(
                "has a -- comment that would swallow the next line, since YAML joins these lines. "
                'Write the SQL as a "|" block'
            )
    for statement in [sql.expression(text)] if is_expression else statements:
        if statement.controls_transaction:
            raise ValueError(
                f"may not use {statement.words[0].upper()}: Enlist begins and ends transactions. "
                'Remove it, and use the "transaction" key; savepoints are allowed'
            )
        if statement.has_positional and _HAVE_PARAMETERS.isdisjoint(statement.words[:4]):
            raise ValueError("uses $ for a value. In SQL, write :name")
    return text


def _variable(name: str) -> str:
    if not re.fullmatch(r"[^\W\d]\w*", name):
        raise ValueError(f'has "{name}"; a name is letters, digits and _, without : or $')
    if name in (*BUILT_IN, "env"):
        raise ValueError(f'has "{name}", which is built in. Choose another name')
    return name


def _isolation(name: Any) -> Any:
    if name == "chaos":
        raise ValueError(
            'cannot be "chaos": PostgreSQL has no level without rollback. '
            'Use "read_committed", or "transaction: not_supported"'
        )
    return name


def _positive(span: float) -> float:
    if not span:
        raise ValueError("must be more than 0; leave it out for the default")
    return span


def _identifier(text: str) -> str:
    # Taken as it stands, it would give all jobs one id, or send all messages astray.
    rest = "" if templates.WHOLE.fullmatch(text) else templates.INSIDE.sub(" ", text)
    if stray := templates.WHOLE.search(rest):
        raise ValueError(
            f"has {stray[0]} inside a text. Write ${{{stray[1]}}}, or $$ for a dollar sign"
        )
    return text


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


_SPAN = {"type": "string", "pattern": r"^(0|([0-9.]+ ?(ms|s|m|h|d) ?)+)$"}
_DURATION = WithJsonSchema({"anyOf": [_SPAN, {"const": 0}], "examples": ["30s", "5m", "1h"]})
Duration = Annotated[float, BeforeValidator(seconds), _DURATION]
Timeout = Annotated[float, BeforeValidator(seconds), AfterValidator(_positive), _DURATION]
Text = Annotated[str, ANY_SCALAR]
Identifier = Annotated[Text, AfterValidator(_identifier)]
Sql = Annotated[str, BeforeValidator(check_sql)]
Expression = Annotated[str, BeforeValidator(lambda text: check_sql(text, True)), ANY_SCALAR]
Variable = Annotated[str, AfterValidator(_variable)]
Variables = Annotated[
    list[Variable], BeforeValidator(as_list, json_schema_input_type=list[str] | str)
]
Queue = Annotated[str, AfterValidator(read_queue_name)]
TransactionOption = Literal["required", "supported", "not_supported"]
Isolation = Annotated[
    Literal["serializable", "snapshot", "repeatable_read", "read_committed", "read_uncommitted"],
    BeforeValidator(_isolation),
]
