"""`publish`: sends any message when the transaction commits, at least once."""

from collections.abc import Iterable
from typing import Any
from uuid import uuid4

from enlist import job
from enlist.errors import TaskError
from enlist.model import templates
from enlist.model.fields import Identifier, Model
from enlist.model.task import Finder, Mistake, Task, task_kind, template_reads
from enlist.tasks._step import Step
from enlist.values import literal


def _check_address(exchange: str, routing_key: str) -> None:
    """Checked before the commit, since an outbox row with such an address could never be sent."""
    try:
        if exchange:
            job.read_queue_name(exchange, 127)
    except ValueError as error:
        raise ValueError(f"the exchange's name {error}") from None
    if len(routing_key.encode()) > 255 or "\0" in routing_key:
        raise ValueError("the routing key may have at most 255 bytes, and no NUL")
    if not (exchange or routing_key):
        raise ValueError('it needs an "exchange", or a queue\'s name as its "routing_key"')


async def publish_message(step: Step, exchange: str, routing_key: str, body: Any) -> None:
    try:
        _check_address(exchange, routing_key)
        encoded = job.encode_body(body)
    except ValueError as error:
        raise TaskError(f"Cannot publish: {error}.") from None
    await step.db.send(job.Message(routing_key, encoded, str(uuid4()), exchange))


class MessageTemplate(Model):
    exchange: Identifier = ""
    routing_key: Identifier = ""
    body: Any
    """Sent as JSON."""


@task_kind("publish")
class Publish(Task):
    publish: MessageTemplate

    def link(self, find: Finder) -> Iterable[Mistake]:
        address = self.publish.exchange, self.publish.routing_key
        try:
            _check_address(*(text if templates.is_constant(text) else "any" for text in address))
        except ValueError as error:
            yield Mistake("publish", f"cannot publish: {error}.")

    def reads(self) -> Iterable[tuple[str, str]]:
        return template_reads(publish=dict(self.publish))

    async def run(self, step: Step) -> None:
        await publish_message(
            step,
            templates.render_text(self.publish.exchange, step.lookup),
            templates.render_text(self.publish.routing_key, step.lookup),
            literal(templates.render(self.publish.body, step.lookup)),
        )
