"""Logs: a line a record, as JSON or as text. An exception shows its type and frames, never its text.

That text may quote a payload or a secret.
"""

import json
import logging
import sys
import traceback
from datetime import UTC, datetime

from keepline.workers.settings import Settings


def start_logging(role: str, settings: Settings) -> None:
    as_json = settings.log.format == "json" or (settings.log.format == "auto" and not sys.stderr.isatty())
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines(role, settings.shard, as_json))
    # Only keepline's own records are written with care for what they hold, so libraries stay at warnings.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("keepline").setLevel(settings.log.level.upper())


class _Lines(logging.Formatter):
    def __init__(self, role: str, shard: int | None, as_json: bool) -> None:
        super().__init__()
        self._source = {"role": role} if shard is None else {"role": role, "shard": shard}
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        # asyncio adds lines that show the failed task with its exception.
        message = record.getMessage().partition("\n")[0] if record.name == "asyncio" else record.getMessage()
        trace = _trace(record.exc_info[1]) if record.exc_info and record.exc_info[1] else []
        if self._as_json:
            line = {"time": time, "level": record.levelname.lower(), **self._source, "message": message}
            return json.dumps({**line, "trace": trace} if trace else line)
        printable = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in message)
        return "\n  ".join([f"{time} {self._source['role']} {record.levelname} {printable}", *trace])


def _trace(error: BaseException) -> list[str]:
    frames = [f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in traceback.extract_tb(error.__traceback__)]
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    return [*frames, type(error).__name__, *(line for member in members for line in _trace(member))]
