"""Turns schedules' ticks into jobs. Each tick moves one row forward, so one worker submits it."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import takewhile
from zoneinfo import ZoneInfo

from enlist import job as wire
from enlist.model.package import Package, Schedule
from enlist.store import outbox
from enlist.store.sessions import Database

LATE = timedelta(minutes=1)

START = "INSERT INTO enlist.schedules VALUES ($1, now()) ON CONFLICT DO NOTHING"
LOCK = "SELECT last_tick, now() FROM enlist.schedules WHERE package = $1 FOR UPDATE"
ADVANCE = "UPDATE enlist.schedules SET last_tick = $2 WHERE package = $1"


def ticks_after(schedule: Schedule, moment: datetime) -> Iterator[datetime]:
    from cronsim import CronSim

    ticks = CronSim(schedule.cron, moment.astimezone(ZoneInfo(schedule.timezone)))
    # In an hour that the clocks repeat, local times alone do not say which comes first.
    return (utc for tick in ticks if (utc := tick.astimezone(UTC)) > moment)


def due_ticks(schedule: Schedule, last: datetime, now: datetime) -> list[datetime]:
    """Every tick of the past minute; if there is none, the latest one that was missed."""
    span = LATE
    while True:
        since = max(last, now - span)
        ticks = list(takewhile(lambda tick: tick <= now, ticks_after(schedule, since)))
        if ticks or since == last:
            return ticks if span == LATE else ticks[-1:]
        span *= 4


async def submit_due(home: Database, package: Package, queue: str) -> float:
    """Returns the seconds until the next tick, by the database's clock."""
    schedule = package.schedule
    assert schedule
    async with home.transaction() as db:
        await db.execute(START, package.name)
        last, now = await db.fetchrow(LOCK, package.name)
        for tick in due_ticks(schedule, last, now):
            job_id = f"{package.name}@{tick:%Y-%m-%dT%H:%M:%SZ}"
            body = wire.encode(job_id, package.name, package.scheduled_parameters(tick), tick)
            await outbox.add(db, wire.Message(queue, body, job_id), package.name)
            await db.execute(ADVANCE, package.name, tick)
    return float((next(ticks_after(schedule, now), now + LATE) - now).total_seconds())
