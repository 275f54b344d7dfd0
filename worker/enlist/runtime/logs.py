"""The worker's log: one line for each event, as text or as JSON."""

import json
import logging
from datetime import UTC, datetime

from enlist.redaction import presentable


class _Lines(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message = presentable(record.getMessage())
        trace = presentable(self.formatException(record.exc_info)) if record.exc_info else ""
        if self._as_json:
            line = {"time": when, "level": record.levelname.lower(), "message": message}
            for name, fact in getattr(record, "facts", {}).items():
                line[name] = presentable(fact) if isinstance(fact, str) else fact
            return json.dumps(line | ({"traceback": trace} if trace else {}))
        # A line break in a job's text must not pass for a line of the log.
        return f"{when} {record.levelname:<7} {message.replace(chr(10), ' | ')}\n{trace}".rstrip()


def configure(as_json: bool = False, level: int = logging.INFO) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines(as_json))
    logging.basicConfig(level=level, handlers=[handler], force=True)
