"""Values outside SQL: `$name` is a variable's value, and `${name}` puts one in a string."""

import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from enlist.errors import TaskError
from enlist.redaction import keep_secret
from enlist.values import Type, Typed, as_text

Lookup = Callable[[str], Typed]

_REFERENCE = r"[^\W\d]\w*(?:\.[\w-]+)*"
WHOLE = re.compile(rf"\$({_REFERENCE})")
INSIDE = re.compile(rf"\$\$|\$\{{({_REFERENCE})\}}")
_SECRET_NAME = re.compile(r"PASS|SECRET|TOKEN|KEY|AUTH|CREDENTIAL", re.IGNORECASE)


def _texts(template: Any) -> Iterator[str]:
    if isinstance(template, str):
        yield template
    elif isinstance(template, dict | list):
        for item in template.values() if isinstance(template, dict) else template:
            yield from _texts(item)


def references(template: Any) -> Iterator[str]:
    """The variables that a template reads, with their fields."""
    for text in _texts(template):
        whole = WHOLE.fullmatch(text)
        names = [whole[1]] if whole else INSIDE.findall(text)
        yield from (name for name in names if name and not name.startswith("env."))


def is_constant(template: Any) -> bool:
    return not any(WHOLE.fullmatch(text) or INSIDE.search(text) for text in _texts(template))


def resolve(reference: str, lookup: Lookup) -> Typed:
    if not reference.startswith("env."):
        return lookup(reference)
    name = reference.removeprefix("env.")
    if name not in os.environ:
        raise TaskError(f"The environment variable {name} is not set. Set it for the worker.")
    if _SECRET_NAME.search(name):
        keep_secret(os.environ[name])
    return Typed("text", os.environ[name])


def render_text(
    template: str, lookup: Lookup, escape: Callable[[str, str], str] | None = None
) -> str:
    """`escape(reference, text)` may rewrite or refuse what each reference puts in."""

    def replace(match: re.Match[str]) -> str:
        if not match[1]:
            return "$"
        value = resolve(match[1], lookup).value
        if value is None:
            # The template is not quoted, since a URL or a header may hold a token.
            raise TaskError(f"{match[0]} is null, and a text needs it. Give it a value.")
        return escape(match[1], as_text(value)) if escape else as_text(value)

    whole = WHOLE.fullmatch(template)
    return replace(whole) if whole else INSIDE.sub(replace, template)


def render_given(template: Any, lookup: Lookup) -> tuple[Type, Any]:
    """The value with its type if it is one variable's, and otherwise with the type ""."""
    if isinstance(template, str) and (whole := WHOLE.fullmatch(template)):
        return resolve(whole[1], lookup)
    return "", render(template, lookup)


def render(template: Any, lookup: Lookup) -> Any:
    """Unquoted constants stay `Plain`, for `convert` or `literal` to read."""
    if isinstance(template, dict):
        return {key: render(item, lookup) for key, item in template.items()}
    if isinstance(template, list):
        return [render(item, lookup) for item in template]
    if not isinstance(template, str) or "$" not in template:
        return template
    if whole := WHOLE.fullmatch(template):
        return resolve(whole[1], lookup).value
    return render_text(template, lookup)
