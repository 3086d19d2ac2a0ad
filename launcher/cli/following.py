"""Show a job's log: a progress bar on a terminal, plain lines elsewhere."""

import sys
from collections.abc import Iterable

from launcher.runs.step_line import StepLine


def _show_with_bar(lines: Iterable[str]) -> None:
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    with Progress(BarColumn(bar_width=20), MofNCompleteColumn(), TextColumn("{task.description}")) as progress:
        task = progress.add_task("", visible=False)
        for line in lines:
            step = StepLine.parse(line)
            if step:
                progress.update(
                    task, completed=step.step, total=step.total_steps, description=step.figures, visible=True
                )
            if not step or "val_loss" in step.figures:
                progress.console.out(line, highlight=False)
            if step and step.step == step.total_steps:
                progress.stop()


def show_lines(lines: Iterable[str]) -> None:
    if sys.stdout.isatty():
        _show_with_bar(lines)
    else:
        for line in lines:
            print(line, flush=True)
