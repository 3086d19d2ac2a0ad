"""The package's log: plain lines, with secrets taken out."""

import logging
from typing import TextIO

MASK = "***"
_SHORTEST_SECRET = 6  # Masking a value such as "1" would wreck every line and hide nothing.
_secrets: set[str] = set()


def hide(secret: str) -> None:
    """From now on, `redact` masks this value."""
    if len(secret) >= _SHORTEST_SECRET:
        _secrets.add(secret)


def redact(text: str) -> str:
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return redact(prefix + super().format(record))


def log_to(stream: TextIO, level: int = logging.INFO) -> None:
    handler = logging.StreamHandler(stream)
    handler.setFormatter(_PlainFormatter())
    logger = logging.getLogger("launcher")
    logger.handlers = [handler]
    logger.setLevel(level)
