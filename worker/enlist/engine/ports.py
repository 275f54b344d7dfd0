"""What the engine needs from a database."""

from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from enlist.engine.step import Step


class Checkpoint(NamedTuple):
    """`state` is done, failed, skipped or list; or entered, if there are only ones below."""

    state: str
    data: Any = None


class Transaction(Protocol):
    async def begin(self) -> None:
        """Claim the receipt or the checkpoint. Raises `Claimed` if it is taken."""

    async def commit(self, data: Any) -> None:
        """Commit, beginning first if need be. `data` is the checkpoint's, or the job's result."""

    async def rollback(self) -> None:
        """Never raises, ignores cancellation, and does nothing once the transaction has ended."""


class Access(Protocol):
    """One task's use of the databases."""

    async def holds(self, condition: str) -> bool: ...

    def explain(self, error: Exception) -> Exception:
        """The error as the engine should see it: `Interrupted`, or a failure of the task."""

    async def close(self) -> None: ...


class Journal(Protocol):
    """The job's checkpoints and transactions."""

    @property
    def reruns(self) -> AbstractAsyncContextManager[Any]:
        """Held by one of the package's jobs at a time."""

    def transaction(self, step: "Step[Any]") -> Transaction: ...

    def access(self, step: "Step[Any]") -> Access: ...

    async def find(self, path: str) -> Checkpoint | None: ...

    async def save(self, path: str, checkpoint: Checkpoint) -> None: ...

    async def delete(self, path: str) -> None: ...

    def note(self, path: str, checkpoint: Checkpoint) -> None:
        """Save it no later than the next checkpoint, and never if there is none."""

    def start_over(self, path: str) -> None:
        """The transaction at `path` conflicted and runs again: drop the notes from below it."""
