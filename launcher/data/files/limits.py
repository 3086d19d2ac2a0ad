"""The limits on one record and on a workbook, and the error for a record that cannot be used."""

from typing import Any

MAX_CHARACTERS = 64 * 2**20
MAX_WORKBOOK_BYTES = 256 * 2**20  # Unpacked. All of a workbook's text is held in memory.
MAX_DEPTH = 64
MAX_TURNS = 100_000
# Where a chat template rewrites earlier turns, it is rendered up to each answer, so the work is quadratic.
MAX_ANSWERS_RENDERED_WHOLE = 1000

TOO_LARGE = f"the record is over the limit of {MAX_CHARACTERS:,} characters. Split it"
TOO_DEEP = f"the record is nested past the limit of {MAX_DEPTH} levels. Flatten it"


class BadRecord(ValueError):
    """A record that cannot be used. The code that knows its file and line adds them to the message."""

    @classmethod
    def in_field(cls, field: str, problem: str) -> "BadRecord":
        return cls(f"field {field}: {problem}")


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    raise BadRecord(TOO_DEEP)
