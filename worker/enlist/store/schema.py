"""Creates and upgrades the `enlist` schema from the numbered files in `migrations/`."""

from pathlib import Path

import asyncpg

from enlist.errors import InputError
from enlist.store.sessions import Database, Session

MIGRATIONS = sorted(Path(__file__).with_name("migrations").glob("*.sql"))


async def _version(db: Session) -> int:
    if not await db.fetchval("SELECT to_regclass('enlist.migrations') IS NOT NULL"):
        return 0
    return int(await db.fetchval("SELECT count(*) FROM enlist.migrations"))


async def migrate(home: Database) -> list[str]:
    """Returns the names of the migrations that were applied."""
    try:
        async with home.transaction() as db:
            # Concurrent CREATE statements fail even with IF NOT EXISTS.
            await db.execute("SELECT pg_advisory_xact_lock(hashtext('enlist.migrate'))")
            # CREATE SCHEMA IF NOT EXISTS wants rights that a given schema's owner may lack.
            if not await db.fetchval("SELECT to_regnamespace('enlist') IS NOT NULL"):
                await db.execute("CREATE SCHEMA enlist")
            version = await _version(db)
            if not version:
                await db.execute("CREATE TABLE enlist.migrations (name text PRIMARY KEY)")
            for path in MIGRATIONS[version:]:
                await db.execute(path.read_text(encoding="utf-8"))
                await db.execute("INSERT INTO enlist.migrations VALUES ($1)", path.stem)
    except asyncpg.InsufficientPrivilegeError as error:
        raise InputError(
            f"{home.title}: {error}. Have an administrator run: "
            "CREATE SCHEMA enlist AUTHORIZATION <this role>;"
        ) from None
    return [path.stem for path in MIGRATIONS[version:]]


async def require_schema(home: Database) -> None:
    """A newer schema passes, so that old workers can run beside new ones."""
    try:
        async with home.session() as db:
            version = await _version(db)
    except asyncpg.InsufficientPrivilegeError as error:
        raise InputError(f"{home.title}: {error}. See docs/operations.md for the grants.") from None
    if version < len(MIGRATIONS):
        state = "has an old" if version else "has no"
        raise InputError(f"{home.title} {state} enlist schema. Run: enlist migrate")
