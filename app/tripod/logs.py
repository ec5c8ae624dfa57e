"""Log lines on standard error, as text or JSON. Users' text can neither start a line nor steer a terminal."""

import json
import logging
import os
import sys
from datetime import UTC, datetime

from tripod.text import printable


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        fields = "".join(f" {key}={value}" for key, value in getattr(record, "fields", {}).items())
        line = printable(f"{self.formatTime(record, '%H:%M:%S')} {level}{record.getMessage()}{fields}")
        return f"{line}\n{self.formatException(record.exc_info)}" if record.exc_info else line


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


class _Stderr(logging.Handler):
    """Writes to standard error, which it looks up for each line so that lines stay above a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        if sys.stderr is None:
            return
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except BrokenPipeError:  # Its reader has gone for good. New workers and the exit would fail on it too.
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), sys.stderr.fileno())
        except OSError:
            pass  # A full disk is no reason to stop serving.


def configure(log_format: str = "text", level: str = "info") -> None:
    handler = _Stderr()
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("tripod").setLevel(level.upper())
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # The client is told; it is their mistake.
