"""`hyperlaunch status [RUN]`."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from launcher.api.run import Run, results_dir
from launcher.cli.arguments import add_overrides, print_json, verb_parser
from launcher.cli.submitted import require_only_results_dir
from launcher.support.errors import Failure, Refusal

_ASKED_AT_ONCE = 8
_FIELDS = ("run", "state", "reason", "backend", "id", "submitted_at", "step", "total_steps", "loss", "folder")


def _row(run: Run) -> dict[str, Any]:
    record, status, outputs = run.folder.record(), run.status(), run.folder.outputs()
    last, progress = (outputs.metrics() or [{}])[-1], outputs.progress()
    row = dict.fromkeys(_FIELDS) | {"run": run.name, "folder": str(run.folder.path)}
    row |= {"state": str(status.state), "reason": status.reason, "step": last.get("step"), "loss": last.get("loss")}
    if record:
        row |= {"backend": record.backend, "id": record.id, "submitted_at": record.submitted_at}
    return row | {"total_steps": progress.total_steps if progress else None}


def _row_in_table(run: Run) -> dict[str, Any]:
    """A run that cannot be read, or whose cluster is out of reach, does not hide the others."""
    try:
        return _row(run)
    except (Failure, Refusal) as error:
        known = {"run": run.name, "state": "unknown", "reason": str(error), "folder": str(run.folder.path)}
        return dict.fromkeys(_FIELDS) | known


def _cells(row: dict[str, Any]) -> dict[str, str]:
    return {
        "run": row["run"],
        "state": row["state"],
        "job": f"{row['backend']} {row['id']}" if row["backend"] else "",
        "step": f"{row['step']}/{row['total_steps'] or '?'}" if row["step"] else "",
        "loss": "" if row["loss"] is None else f"{row['loss']:.4f}",
        "reason": row["reason"],
    }


def _print_table(rows: list[dict[str, Any]]) -> None:
    cells = [_cells(row) for row in rows]
    lines = [[name.upper() for name in cells[0]], *([text.partition("\n")[0] for text in c.values()] for c in cells)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(text.ljust(width) for text, width in zip(line, widths, strict=True)).rstrip())


def run(arguments: list[str]) -> int:
    parser = verb_parser("status", json_flag=True)
    parser.add_argument("run", nargs="?", metavar="RUN", help="a run folder or name; by default every run")
    add_overrides(parser)
    options = parser.parse_intermixed_args(arguments)
    name, overrides = options.run, options.overrides
    if name and name.startswith("base_results_dir="):
        name, overrides = (overrides[0] if overrides else None), [name, *overrides[1:]]
    require_only_results_dir(overrides)

    if name:
        row = _row(Run.find(name, overrides, options.config_dir))
        if options.json:
            print_json(row)
        else:
            cells = _cells(row) | {"folder": row["folder"]}
            print(*(f"{label + ':':<8}{text}" for label, text in cells.items() if text), sep="\n")
        return 0
    base = results_dir(overrides, options.config_dir)
    with ThreadPoolExecutor(_ASKED_AT_ONCE) as pool:
        rows = list(pool.map(_row_in_table, Run.all_under(base)))
    if options.json:
        print_json(rows)
    elif rows:
        _print_table(rows)
    else:
        print(f"No runs under {base}.")
    return 0
