"""OpenTelemetry traces, carried in message headers from producer to job to follow-up job.

Tracing is on only in a process that has set up a tracer provider. Others never import it.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from enlist.errors import Interrupted


def is_on() -> bool:
    trace = sys.modules.get("opentelemetry.trace")
    return trace is not None and not isinstance(
        trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider
    )


def outgoing_headers() -> dict[str, Any] | None:
    if not is_on():
        return None
    from opentelemetry import propagate

    headers: dict[str, Any] = {}
    propagate.inject(headers)
    return headers or None


def job_span(package: str, job_id: str, headers: Mapping[str, Any]) -> AbstractContextManager[Any]:
    return _span(package, job_id, headers) if is_on() else nullcontext()


@contextmanager
def _span(package: str, job_id: str, headers: Mapping[str, Any]) -> Iterator[None]:
    from opentelemetry import propagate, trace

    with trace.get_tracer("enlist").start_as_current_span(
        f"process {package}",
        context=propagate.extract({k: v for k, v in headers.items() if isinstance(v, str)}),
        kind=trace.SpanKind.CONSUMER,
        attributes={"messaging.system": "rabbitmq", "messaging.message.id": job_id},
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            yield
        except Interrupted as interruption:  # no attempt was made, so it must not pass for one
            span.update_name(f"receive {package}")
            span.set_attribute("enlist.interruption", type(interruption).__name__)
            raise


def mark_failed(message: str) -> None:
    if is_on():
        from opentelemetry import trace

        trace.get_current_span().set_status(trace.StatusCode.ERROR, message)
