"""One row of metrics for each step of the run, from those of the replicas that were in its round."""

import json
import statistics
from collections.abc import Sequence
from typing import Any

Row = dict[str, Any]
_COMBINED = {
    "tokens": sum,
    "world_size": sum,
    "seconds": max,
    "peak_memory_gib": max,
    "step": max,
    "learning_rate": max,
}


def _mean_row(rows: Sequence[Row]) -> Row:
    merged: Row = {}
    for name in dict.fromkeys(name for row in rows for name in row if name != "skipped"):
        values = [row[name] for row in rows if row.get(name) is not None]
        merged[name] = _COMBINED.get(name, statistics.fmean)(values) if values else None  # type: ignore[operator]
    return merged | {"replicas": len(rows)} | ({"skipped": True} if all(row.get("skipped") for row in rows) else {})


def merged_lines(texts: Sequence[str]) -> list[str]:
    """Each text has a replica's rows of the round."""
    by_step = zip(*(map(json.loads, text.splitlines()) for text in texts), strict=True)
    return [json.dumps(_mean_row(rows)) + "\n" for rows in by_step]


def reopened(line: str) -> Row:
    """A written row as the loop had it."""
    return {name: float("nan") if value is None else value for name, value in json.loads(line).items()}
