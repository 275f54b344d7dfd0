"""Relays the outbox: lock due rows, publish them confirmed, delete them."""

import asyncio
import logging
import struct
from contextlib import suppress
from itertools import groupby

from pamqp.commands import Basic

from enlist import job as wire
from enlist.broker.confirms import Declined, Refused
from enlist.broker.publisher import Publisher
from enlist.errors import InputError
from enlist.store import dead_letters, outbox, receipts
from enlist.store.dead_letters import DeadLetter
from enlist.store.outbox import Row
from enlist.store.sessions import Database, Session

log = logging.getLogger("enlist")

# No NOTIFY: it would make all the commits that send a message queue for one lock.
POLL_SECONDS = 0.15
GATHER_SECONDS = 0.005
BATCH_ROWS = 1000
BATCH_BYTES = 8 * 2**20
MAX_PROPERTY_BYTES = 130_000  # more than a frame closes the connection
PUT_OFF_SECONDS = (0.5, 1, 2, 4, 8)


def _fault_of(message: wire.Message) -> str | None:
    try:
        Basic.Publish(exchange=message.exchange, routing_key=message.routing_key).marshal()
        size = len(Basic.Properties(headers=message.headers, message_id=message.id).marshal())
    except (ValueError, TypeError, ArithmeticError, RecursionError, struct.error) as error:
        return str(error)
    return f"its headers have {size:,} bytes" if size > MAX_PROPERTY_BYTES else None


class Relay:
    def __init__(self, home: Database, publisher: Publisher, default_queue: str) -> None:
        self._home, self._publisher, self._default_queue = home, publisher, default_queue
        self._wake = asyncio.Event()
        self.wake = self._wake.set

    async def step(self) -> None:
        """Wait a moment for rows, then relay until none is due."""
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL_SECONDS):
                await self._wake.wait()
        if not self._wake.is_set():
            async with self._home.session() as db:
                if not await outbox.any_due(db):
                    return
        self._wake.clear()
        while (sent := await self._relay()) and (sent == BATCH_ROWS or not self._wake.is_set()):
            pass
        await asyncio.sleep(GATHER_SECONDS)  # under load, fewer and fuller batches

    async def _relay(self) -> int:
        async with self._home.transaction() as db:
            rows = await outbox.take(db, BATCH_ROWS, BATCH_BYTES, self._default_queue)
            finished = []
            # The driver's refusal would fail the whole batch, again and again.
            for row in [row for row in rows if row.message.headers or not row.package]:
                if fault := _fault_of(row.message):
                    await self._bury(db, row, f"AMQP cannot carry this message: {fault}")
                    finished.append(row.id)
            # A missing exchange closes the channel, so each exchange's rows go by themselves.
            sound = [row for row in rows if row.id not in finished]
            sound.sort(key=lambda row: row.message.exchange)
            for _, group in groupby(sound, lambda row: row.message.exchange):
                batch = list(group)
                refusals = await self._publisher.publish([row.message for row in batch])
                for row, refusal in zip(batch, refusals, strict=True):
                    if not refusal or await self._handle(db, row, refusal):
                        finished.append(row.id)
            if finished:
                await outbox.delete(db, finished)
        return len(rows)

    async def _handle(self, db: Session, row: Row, refusal: Refused) -> bool:
        """Put the row off, or make it a dead letter and return True."""
        error: Exception = refusal
        if row.package and not isinstance(refusal, Declined):
            try:
                await self._publisher.declare(row.message.routing_key)
            except InputError as conflict:
                error = conflict
        if row.failures < len(PUT_OFF_SECONDS) or isinstance(refusal, Declined):
            is_mended = row.package and error is refusal and not row.failures
            await outbox.put_off(db, row, 0 if is_mended else PUT_OFF_SECONDS[min(row.failures, 4)])
            return False
        return await self._bury(db, row, str(error))

    async def _bury(self, db: Session, row: Row, error: str) -> bool:
        message = row.message
        found = {"message_id": message.id, "headers": message.headers or {}, "sent_by": row.sender}
        letter = DeadLetter("undeliverable", error, message.routing_key, message.body, found)
        letter.exchange, letter.package = message.exchange, row.package
        if row.package:
            letter.job_id = message.id
            with suppress(wire.Unreadable):
                letter.digest = wire.decode(message.body, message.id).digest
        elif row.sender:
            letter.package = await receipts.package_of(db, row.sender)
        is_free = letter.digest and await receipts.try_lock(db, message.id)
        owns_receipt = bool(is_free) and await dead_letters.bury(db, letter)
        await dead_letters.add(db, letter, owns_receipt=owns_receipt)
        log.error("message %s failed, dead letter (undeliverable): %s", message.id, error)
        return True
