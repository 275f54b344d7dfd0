"""Finishes transactions over several databases that their worker could not finish."""

from contextlib import suppress
from typing import Any
from uuid import UUID

import asyncpg

from enlist.errors import InputError, Outage
from enlist.settings import HOME
from enlist.sql import quote_text
from enlist.store import decisions
from enlist.store.sessions import Databases

PREPARED = """
    SELECT gid, prepared FROM pg_prepared_xacts
    WHERE database = current_database() AND starts_with(gid, $1)
      AND prepared <= now() - make_interval(secs => $2)
"""
# One database's trouble must not keep the others in doubt.
_OBSTACLES = (Outage, InputError, asyncpg.PostgresError)


def _prefix(databases: Databases) -> str:
    return f"enlist:{databases.home.facts['identity']}:"


def prepared_name(databases: Databases, decision: UUID, connection: str) -> str:
    return f"{_prefix(databases)}{decision}:{connection}"


async def settle(databases: Databases, decision: UUID, participants: dict[str, str]) -> bool:
    """Abort unless home has committed, and have the participants follow. True once all have."""
    async with databases.home.session() as home:
        standing = await decisions.stand(home, decision)
    if standing is None:
        return False
    outcome, decided = standing
    finished = [
        await _finish(databases, decision, name, identity, outcome)
        for name, identity in (decided or participants).items()
    ]
    # With no row, a later sweep aborts again; so only a commit must wait for every participant.
    if all(finished) or outcome == "abort":
        async with databases.home.session() as home:
            await decisions.delete(home, decision)
    return all(finished)


async def _finish(
    databases: Databases, decision: UUID, name: str, identity: str, outcome: str
) -> bool:
    # The name may mean another database to this worker, where "no such transaction" proves nothing.
    for database in sorted(databases.values(), key=lambda database: database.name != name):
        if database.facts.get("identity", identity) != identity:
            continue
        verb = "COMMIT" if outcome == "commit" else "ROLLBACK"
        with suppress(*_OBSTACLES):  # such as another worker being at it
            async with database.session() as session:
                if database.facts["identity"] == identity:
                    with suppress(asyncpg.UndefinedObjectError):  # already finished
                        gid = quote_text(prepared_name(databases, decision, name))
                        await session.execute(f"{verb} PREPARED {gid}")
                    return True
    return False


async def finish_job(databases: Databases, job_id: str) -> None:
    """Raises `Outage` while a database has yet to follow one of the job's commits."""
    async with databases.home.session() as home:
        standing = await decisions.standing(home, 0, job_id)
    for decision in standing:
        if not await settle(databases, decision["id"], {}):
            raise unfinished(decision["participants"])


def unfinished(participants: dict[str, str]) -> Outage:
    names = " and ".join(participants)
    return Outage(
        f'The job has committed, but "{names}" has yet to follow. Any worker, or `enlist run`, '
        "finishes the commit once it can reach that database.",
        names,
    )


async def in_doubt(databases: Databases, age: float = 0) -> list[dict[str, Any]]:
    """This home's unfinished transactions that are at least `age` seconds old, decisions first."""
    async with databases.home.session() as home:
        found = {decision["id"]: decision for decision in await decisions.standing(home, age)}
    for database in (database for database in databases.values() if database.name != HOME):
        with suppress(*_OBSTACLES):
            async with database.session() as session:
                for gid, since in await session.fetch(PREPARED, _prefix(databases), age):
                    text, _, name = gid.removeprefix(_prefix(databases)).partition(":")
                    undecided: dict[str, Any] = {
                        "outcome": "undecided",
                        "job_id": None,
                        "participants": {},
                    }
                    entry = found.setdefault(
                        UUID(text), {"id": UUID(text), "since": since, **undecided}
                    )
                    entry["participants"][name] = database.facts["identity"]
    return list(found.values())


async def sweep(databases: Databases, age: float) -> int:
    """Settle what is in doubt, leaving younger ones to their workers. Returns how many remain."""
    doubts = await in_doubt(databases, age)
    return sum([not await settle(databases, d["id"], d["participants"]) for d in doubts])
