"""What a task is handed when it runs."""

from typing import TypeAlias

from enlist.engine import step
from enlist.transactions.access import Access

Step: TypeAlias = step.Step[Access]
