"""Enlist: jobs whose database writes, messages and acknowledgement happen together, once."""

import importlib
from typing import TYPE_CHECKING, Any

from enlist.errors import EnlistError, InputError, JobFailed, Reject, Retry, Unreachable

if TYPE_CHECKING:
    from enlist.client.asynchronous import AsyncClient
    from enlist.client.blocking import Client
    from enlist.model.functions import package
    from enlist.runtime.testing import run, run_async
    from enlist.tasks._context import Context

# Imported on first use, so that `enlist --help` and a producer load only what they need.
_LAZY = {
    "AsyncClient": "client.asynchronous",
    "Client": "client.blocking",
    "Context": "tasks._context",
    "package": "model.functions",
    "run": "runtime.testing",
    "run_async": "runtime.testing",
}

__all__ = [
    "AsyncClient",
    "Client",
    "Context",
    "EnlistError",
    "InputError",
    "JobFailed",
    "Reject",
    "Retry",
    "Unreachable",
    "package",
    "run",
    "run_async",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'enlist' has no attribute '{name}'")
    return getattr(importlib.import_module(f"enlist.{_LAZY[name]}"), name)
