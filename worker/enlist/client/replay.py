"""Replaying dead letters, for the command and the console alike."""

import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field, replace
from typing import Any
from uuid import uuid4

import anyio

from enlist import job as wire
from enlist.broker.properties import copyable
from enlist.client.letters import BATCH_ROWS, Kind, kind_of
from enlist.client.parameters import Edit
from enlist.client.wording import counted
from enlist.errors import Hopeless, InputError, Unknown
from enlist.job import Job, Message, Unreadable
from enlist.store import checkpoints, letter_search, receipts, replays
from enlist.store.letter_search import Letter, Selection
from enlist.store.replays import Replay
from enlist.store.sessions import Database, Session
from enlist.values import from_json

TAKEN = "Its id belongs to another job. Add --new-id."
LISTED = 100  # a report names this many new ids, and this many reasons for leaving letters


@dataclass(frozen=True)
class Options:
    edit: Edit | None = None
    body: bytes | None = None  # sent in place of the letter's own
    new_id: bool = False
    resume: bool = False
    from_start: bool = False
    limit: int | None = None
    rate: float | None = None  # letters a second
    dry_run: bool = False

    def __post_init__(self) -> None:
        if self.resume and self.from_start:
            raise InputError("--resume and --from-start contradict each other. Give one.")
        if self.limit is not None and self.limit < 1:
            raise InputError("--limit must be at least 1.")
        if self.rate is not None and not 0 < self.rate < 1e9:
            raise InputError("--rate must be a number of letters a second above 0, such as 50.")


@dataclass
class Report:
    dry_run: bool = False
    matched: int = 0
    wanted: int = 0  # as many of those as the limit allows
    replayed: int = 0
    left: int = 0
    refusals: dict[str, dict[str, Any]] = field(default_factory=dict)  # by why: count and example
    repeats: Counter[str] = field(default_factory=Counter)  # committed tasks, and for how many jobs
    standing_failures: int = 0  # jobs whose checkpointed failure is not tried again
    new_ids: list[dict[str, Any]] = field(default_factory=list)

    def refuse(self, letter: Letter, why: str) -> None:
        self.left += 1
        if why in self.refusals or len(self.refusals) < LISTED:
            first = {"count": 0, "letter": letter.id, "id": letter.job_id}
            self.refusals.setdefault(why, first)["count"] += 1

    def add(self, sent: Replay, options: Options) -> None:
        letter = sent.letter
        self.replayed += 1
        self.repeats.update(sent.repeats)
        if letter.has_checkpoints and not (options.resume or options.from_start):
            self.standing_failures += bool(letter.has_failure_checkpoint)
        if options.new_id and not self.dry_run and len(self.new_ids) < LISTED:
            new_id = sent.message.id
            self.new_ids.append({"letter": letter.id, "id": letter.job_id, "new_id": new_id})

    def warnings(self) -> Iterator[str]:
        verb = "Would repeat" if self.dry_run else "Repeating"
        for path, count in self.repeats.items():
            yield f'{verb} "{path}", which had committed, for {counted(count, "job")}.'
        if self.standing_failures:
            yield (
                f"In {counted(self.standing_failures, 'job')}, tasks ran on after a failure, so "
                "that failure stands. Only --resume or --from-start tries it again."
            )


def prepare(letter: Letter, options: Options) -> Replay:
    """What replaying this letter sends. Raises `InputError` if it must be left."""
    properties = from_json(letter.properties)
    body = letter.job or letter.body if options.body is None else options.body
    message_id = letter.job_id or properties.get("message_id")
    headers = copyable(properties.get("headers"))
    if letter.job:
        headers[wire.JOB_HEADER] = True
    message = Message(letter.routing_key, body, message_id or "", letter.exchange, headers)
    replay = Replay(letter, message, None, options.body is not None, properties.get("sent_by"))
    if options.new_id:
        message.id = str(uuid4())
    elif letter.reason == "id_conflict":
        raise InputError(TAKEN)
    elif letter.reason == "no_id" and options.body is None:
        raise InputError("It has no id. Add --new-id.")
    if (kind := kind_of(letter)) in (Kind.PUBLISHED, Kind.FOREIGN):
        if options.edit:
            raise InputError("It is not a job, so it has no parameters. Change it with --body.")
        if kind is Kind.FOREIGN and not options.new_id:
            message.id = properties.get("message_id") or message.id or str(uuid4())
        return replay
    job = replay.job = _job(replay, options)
    is_same_id = job.id == letter.job_id
    if not (is_same_id or options.new_id or letter.digest is None):
        raise InputError("The new body has another id. Keep the id, or add --new-id.")
    is_changed = not is_same_id or job.digest != letter.digest
    if letter.has_checkpoints and is_changed and not (options.resume or options.from_start):
        raise InputError(
            "It has committed a part of its work. Add --resume to keep that work, "
            "or --from-start to repeat it."
        )
    return replay


def _job(replay: Replay, options: Options) -> Job:
    """Apply the edits to the message. With none, its bytes stay as they came."""
    message = replay.message
    try:
        if options.new_id and type(document := wire.read_body(message.body)) is dict:
            message.body = wire.encode_body(document | {"id": message.id})
        job = wire.decode(message.body, message.id)
        if options.edit:
            document = wire.read_body(message.body) | {"parameters": options.edit(job)}
            message.body, replay.is_edited = wire.encode_body(document), True
            job = wire.decode(message.body, message.id)
    except (Unreadable, ValueError, ArithmeticError) as error:
        raise InputError(f"It is not a job: {error}. Repair it with --body.") from None
    except (Hopeless, Unknown) as error:
        raise InputError(str(error)) from None
    message.id = job.id
    return job


async def replay(home: Database, selection: Selection, options: Options) -> AsyncIterator[Report]:
    """Replay the oldest first. Yields the report so far, often; the caller may stop at any."""
    report, due = Report(options.dry_run), time.monotonic()
    selection = replace(selection, state="open")
    async with home.session() as db:
        report.matched, highest = await letter_search.extent(db, selection)
    if options.body is not None and report.matched > 1:
        raise InputError(f"--body repairs one letter, and {report.matched:,} match. Use --letter.")
    wanted = report.wanted = min(options.limit or report.matched, report.matched)
    yield report
    # A job that dies again meanwhile has a higher id, and waits for the next replay.
    selection = replace(selection, until=highest)
    rate = None if options.dry_run else options.rate
    while report.replayed < wanted and report.replayed + report.left < report.matched:
        if (now := time.monotonic()) < due:
            await anyio.sleep(min(due - now, 0.2))
            yield report
            continue
        size = min(BATCH_ROWS, wanted - report.replayed, int(rate / 10) or 1 if rate else wanted)
        async with home.transaction() as db:
            # Whoever waits for these locks then finds the letters closed, and passes them by.
            letters = await letter_search.batch(
                db, selection, size, lock=not options.dry_run, attempts=False
            )
            if not letters:
                return
            ready = await _replay_batch(db, letters, options, report)
        for sent in ready:  # only now, since a batch that is interrupted has done nothing
            report.add(sent, options)
        due = now + len(ready) / rate if rate else now  # a stall earns no burst
        selection = replace(selection, after=letters[-1].id)
        yield report


async def _replay_batch(
    db: Session, letters: list[Letter], options: Options, report: Report
) -> list[Replay]:
    ready = []
    for letter in letters:
        try:
            ready.append(await _checked(db, prepare(letter, options), options))
        except InputError as refusal:
            report.refuse(letter, str(refusal))
    if ready and not options.dry_run:
        await replays.write(db, ready, resume=options.resume, from_start=options.from_start)
    return ready


async def _checked(db: Session, replay: Replay, options: Options) -> Replay:
    """Look up whether its id is free, and which committed tasks it would repeat."""
    letter = replay.letter
    # A letter with no receipt of its own may name an id that other work has taken.
    if replay.job and not (options.new_id or letter.owns_receipt):
        receipt = await receipts.find(db, replay.job.id)
        if receipt and receipt.digest != replay.job.digest:
            raise InputError(TAKEN)
    if options.from_start and letter.has_checkpoints and letter.job_id:
        found = await checkpoints.summary(db, letter.job_id)
        replay.repeats = [path[1:] for path, state, _ in found if state == "done"]
    return replay
