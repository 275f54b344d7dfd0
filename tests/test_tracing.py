"""One trace runs from the producer through the job to its follow-up job."""

import json

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

import enlist
from tests.project import eventually

SET_UP = """
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

    exporter = ConsoleSpanExporter(
        out=open("spans.jsonl", "a"), formatter=lambda span: span.to_json(None) + "\\n")
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
"""


async def test_a_trace_is_carried_to_the_job_its_retry_and_its_follow_up(project, monkeypatch):
    project.write("telemetry.py", SET_UP)
    project.write("second", "tasks: [{name: work, sql: SELECT 1}]")
    project.write(
        "first",
        """
        retry: {delays: [50ms]}
        tasks: [{name: flaky, sql: "SELECT 1 / (:attempt - 1)"}, {name: next, submit: second}]
        """,
    )
    provider = TracerProvider()
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    async with enlist.AsyncClient(settings=project.settings) as client:
        with provider.get_tracer("shop").start_as_current_span("checkout") as checkout:
            await client.submit("first", id="plain")
            await client.submit("first", id="transactional", connection=project.db)
    await project.worker()
    path = project.folder / "spans.jsonl"
    await eventually(lambda: path.read_text().count('"process '), 6)

    spans = [json.loads(line) for line in path.read_text().splitlines() if '"process ' in line]
    origin = checkout.get_span_context()
    assert {span["context"]["trace_id"] for span in spans} == {f"0x{origin.trace_id:032x}"}
    names = {span["context"]["span_id"]: span["name"] for span in spans}
    names[f"0x{origin.span_id:016x}"] = "checkout"
    links = [(names[s["parent_id"]], s["name"], s["status"]["status_code"]) for s in spans]
    assert sorted(links) == [
        *[("checkout", "process first", "ERROR")] * 2,
        *[("checkout", "process first", "UNSET")] * 2,
        *[("process first", "process second", "UNSET")] * 2,
    ]
