"""Reads a delivery as a job: from Enlist's own format, or by a package's `consume` mapping."""

from dataclasses import dataclass
from typing import Any

from enlist import job as wire
from enlist.broker import properties
from enlist.broker.link import Delivery
from enlist.broker.topology import dead_queue
from enlist.engine.outcomes import Failure
from enlist.engine.step import Variables, look_inside
from enlist.errors import Hopeless, TaskError, Unknown
from enlist.job import Job, Unreadable
from enlist.model import templates
from enlist.model.catalog import Catalog
from enlist.model.package import Package, RetryPolicy
from enlist.model.plan import Plan
from enlist.runtime.policy import UNKNOWN
from enlist.store.dead_letters import DeadLetter
from enlist.transactions.transaction import Opening
from enlist.values import Plain, Typed, from_json, literal, to_json

_BROKER_REASONS = {
    "expired": "Its own expiration passed before a worker took it.",
    "delivery_limit": "It was returned to its queue more often than the queue allows.",
}


@dataclass(slots=True, eq=False)
class Arrival:
    """It has a job or is unreadable; and a job has a plan or an obstacle."""

    delivery: Delivery
    queue: str  # where its retries and replays go
    job: Job | None = None
    unreadable: Unreadable | None = None
    plan: Plan | None = None
    variables: Variables | None = None
    obstacle: Failure | None = None  # why its next attempt fails without running
    is_mapped: bool = False
    is_new: bool = False  # as far as is known, the job has no receipt
    opening: Opening | None = None

    def give_back(self) -> None:
        """Does nothing if it is settled."""
        if self.opening:
            self.opening.drop()
        self.delivery.give_back()

    @property
    def policy(self) -> RetryPolicy:
        return self.plan.package.retry if self.plan else RetryPolicy()

    def dead_letter(self, reason: str, error: str, task: str | None = None) -> DeadLetter:
        found = properties.describe(self.delivery.properties)
        letter = DeadLetter(reason, error, self.queue, self.delivery.body, found, task=task)
        if job := self.job:
            letter.job_id, letter.digest, letter.package = job.id, job.digest, job.package
            if self.is_mapped:
                letter.job = to_json(
                    {"id": job.id, "package": job.package, "parameters": job.parameters}
                )
        elif self.unreadable:
            letter.job_id, letter.package = self.unreadable.id, self.unreadable.package
        return letter


class Reader:
    def __init__(self, catalog: Catalog, queues: list[str]) -> None:
        self._catalog = catalog
        self._living = {dead_queue(queue): queue for queue in queues}
        packages = (plan.package for plan in catalog.values())
        self._consumers = {
            package.consume.queue: package for package in packages if package.consume
        }

    def read(self, delivery: Delivery) -> Arrival:
        source = delivery.link.queue
        arrival = Arrival(delivery, self._living.get(source, source))
        try:
            job = arrival.job = self._job(arrival)
            if arrival.queue != source:
                raise _given_up(delivery.headers)
            plan = self._catalog[job.package]
            arrival.variables, arrival.plan = plan.package.bind(job.parameters), plan
            arrival.is_new = plan.is_atomic and not delivery.is_redelivered
        except Unreadable as error:
            arrival.unreadable = error
        except (Hopeless, Unknown) as error:
            arrival.obstacle = Failure.of(error, None)
            arrival.obstacle.reason = arrival.obstacle.reason or UNKNOWN
        except Exception as error:  # no message may stop the worker, or the jobs behind it
            arrival.job, arrival.unreadable = None, Unreadable("unreadable", repr(error), None)
        return arrival

    def _job(self, arrival: Arrival) -> Job:
        delivery = arrival.delivery
        package = self._consumers.get(arrival.queue)
        if package and wire.JOB_HEADER not in delivery.headers:
            arrival.is_mapped = True
            headers = properties.plain(delivery.headers)
            return _mapped(package, delivery.body, delivery.message_id, headers)
        job = wire.decode(delivery.body, delivery.message_id)
        if package and job.package != package.name:
            raise Unreadable("unreadable", f'this queue runs only "{package.name}"', job.id)
        return job


def _given_up(headers: dict[str, Any]) -> Hopeless:
    reason = str(headers.get("x-last-death-reason") or headers.get("x-first-death-reason"))
    if reason not in _BROKER_REASONS:
        return Hopeless("broker", f"RabbitMQ moved it to the dead queue ({reason[:100]}).")
    return Hopeless(reason, _BROKER_REASONS[reason])


def _mapped(package: Package, body: bytes, message_id: str | None, headers: dict[str, Any]) -> Job:
    consume = package.consume
    assert consume

    def lookup(reference: str) -> Typed:
        name, _, fields = reference.partition(".")
        return look_inside(message[name], name, fields) if fields else message[name]

    job_id = None
    try:
        message = {"body": Typed("json", wire.read_body(body)), "headers": Typed("json", headers)}
        given = templates.render(consume.id, lookup) if consume.id else message_id
        if given is None:
            why = 'the message has no id; map one with "id" under "consume", or set its message_id'
            raise Unreadable("no_id", why, None, package.name)
        job_id, parameters = wire.read_id(given), {}
        for name, template in consume.with_.items():
            try:
                value = templates.render(template, lookup)
            except TaskError:
                if not package.parameters[name].has_default:
                    raise
            else:
                is_text = isinstance(value, Plain) and package.parameters[name].type == "text"
                parameters[name] = str(value) if is_text else literal(value)
        return Job(job_id, package.name, from_json(to_json(parameters)))
    except (ValueError, TaskError) as error:
        raise Unreadable("unreadable", str(error), job_id, package.name) from None
