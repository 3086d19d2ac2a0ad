"""Hyperlaunch and its peers side by side: the same model, tokens, order and precision, each in a fresh process.

python -m benchmarks.against_trl DATA_FOLDER [--works gsm8k banking77 dpo grpo] [--runs 3] [--llamafactory PYTHON]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.speed.works import BATCH, WORKS, Work, overrides_of
from launcher.api import launch, load
from launcher.data.prepare import prepare
from launcher.support.process import CPU_ALLOCATOR_ENV

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEADER = f"{'':<35}{'tokens/s':>9}{'our lead':>10}{'peak GiB':>10}{'last loss':>11}{'loss gap':>10}{'norm gap':>10}"
Steps = list[dict[str, Any]]


def _hyperlaunch(overrides: list[str]) -> Steps:
    run = launch(load(overrides))
    log = list(run.logs(follow=True))
    if run.status().state != "finished":
        sys.exit("\n".join(log))
    return run.metrics()


def _peer(python: str, name: str, arguments: list[str], environment: dict[str, str]) -> Steps:
    command = [python, "-m", f"benchmarks.speed.{name}_peer", *arguments]
    child = subprocess.run(command, capture_output=True, text=True, check=False, env=os.environ | environment)
    if child.returncode:
        sys.exit(child.stderr)
    return json.loads(child.stdout.rpartition("\nSTEPS ")[2].splitlines()[0])


def _labelled_rows(overrides: list[str], folder: Path) -> str:
    train = prepare(load(overrides)).train
    sequences = (train[index].sequences[0] for index in range(len(train)))
    rows = [
        {"input_ids": ids.tolist(), "attention_mask": [1] * len(ids), "labels": np.where(trained, ids, -100).tolist()}
        for ids, trained in ((each.ids, each.loss_mask) for each in sequences)
    ]
    (folder / "rows.json").write_text(json.dumps(rows))
    return str(folder / "rows.json")


def _peers(work: Work, overrides: list[str], folder: Path, options: Any, run: int) -> Iterator[tuple[str, Steps]]:
    def trl(size: int, environment: dict[str, str], **settings: Any) -> Steps:
        return _peer(sys.executable, "trl", [json.dumps({"micro_batch": size, **settings}), *overrides], environment)

    if options.tune:
        for size in options.tune:
            yield f"TRL, micro-batch {size}", trl(size, CPU_ALLOCATOR_ENV, max_steps=1)
        return
    size = options.micro_batch or work.trl_micro_batch
    yield f"TRL, micro-batch {size}", trl(size, {})
    if not options.on_gpu and run == 0:  # No option of TRL's, but any process can be started with it.
        yield "TRL with our allocator settings", trl(size, CPU_ALLOCATOR_ENV)
    if options.llamafactory and work.technique == "sft":
        arguments = [options.model, options.dtype, str(size), _labelled_rows(overrides, folder)]
        yield f"LLaMA-Factory, micro-batch {size}", _peer(options.llamafactory, "llamafactory", arguments, {})


def _relative_gap(theirs: float, own: float) -> float:
    """A gradient can be zero, as when no group of completions differs in reward."""
    return abs(theirs / own - 1) if own else abs(theirs)


def _show(name: str, steps: Steps, ours: Steps, work: Work) -> float:
    """Returns tokens a second. Tokens are the examples' own: no padding, and a shared one each time."""
    timed = slice(min(work.first_timed_step, len(steps) - 1), len(steps))
    tokens, own_seconds = (sum(row[key] for row in ours[timed]) for key in ("tokens", "seconds"))
    seconds, pairs = sum(row["seconds"] for row in steps[timed]), list(zip(steps, ours, strict=False))
    loss_gap = max(abs(theirs["loss"] - own["loss"]) for theirs, own in pairs)
    norm_gap = max(_relative_gap(theirs["grad_norm"], own["grad_norm"]) for theirs, own in pairs)
    figures = f"{steps[-1]['peak_memory_gib']:>10.2f}{steps[-1]['loss']:>11.5f}{loss_gap:>10.0e}{norm_gap:>10.0e}"
    print(f"  {name:<33}{tokens / seconds:>9.0f}{seconds / own_seconds:>9.2f}x{figures}", flush=True)
    return tokens / seconds


def _show_ceiling(speed: float, overrides: list[str], options: Any) -> None:
    from transformers import AutoConfig

    from benchmarks.speed.ceiling import frozen_flops_per_token, matmul_flops_per_second

    train, matmul = prepare(load(overrides)).train, matmul_flops_per_second(options.dtype)
    labelled = train.label_counts[BATCH:].sum() / train.lengths[BATCH:].sum()
    ceiling = matmul / frozen_flops_per_token(AutoConfig.from_pretrained(options.model), labelled)
    print(f"  Matmul: {matmul / 1e9:.0f} GFLOP/s, a ceiling of {ceiling:.0f} tokens/s; we reach {speed / ceiling:.0%}.")


def compare(work: Work, data: Path, options: Any, *, with_ceiling: bool) -> None:
    speeds = defaultdict(list)
    for run in range(options.runs):
        with tempfile.TemporaryDirectory() as folder:
            overrides = overrides_of(work, data, options.model, options.dtype, Path(folder))
            ours = _hyperlaunch(overrides)
            speeds["Hyperlaunch"].append(_show("Hyperlaunch", ours, ours, work))
            for peer, steps in _peers(work, overrides, Path(folder), options, run):
                speeds[peer].append(_show(peer, steps, ours, work))
            if with_ceiling and run == options.runs - 1:
                _show_ceiling(statistics.median(speeds["Hyperlaunch"]), overrides, options)
    if options.runs > 1:
        medians = {trainer: statistics.median(each) for trainer, each in speeds.items()}
        for trainer, median in medians.items():
            lead = medians["Hyperlaunch"] / median
            print(f"  {trainer:<33}{median:>9.0f}{lead:>9.2f}x  median of {len(speeds[trainer])}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    files = ", ".join(work.file for work in WORKS.values())
    parser.add_argument("data", type=Path, help=f"a folder with {files}; or GSM8K alone, as one file")
    parser.add_argument("--works", nargs="+", choices=WORKS, default=[*WORKS])
    parser.add_argument("--examples", type=int, help="in place of each work's own number; for grpo, the prompts")
    parser.add_argument("--runs", type=int, default=1, help="alternate the trainers this often, and give medians")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--micro-batch", type=int, help="the peers', in place of the best on a CPU")
    parser.add_argument("--tune", type=int, nargs="+", metavar="SIZE", help="try these micro-batches for one step")
    parser.add_argument("--llamafactory", metavar="PYTHON", help="of an environment that has it")
    options = parser.parse_args()
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "GRADIO_ANALYTICS_ENABLED": "False"}
    options.on_gpu = options.dtype == "bfloat16"
    print(HEADER)
    for name in options.works if options.data.is_dir() else ["gsm8k"]:
        work = replace(WORKS[name], examples=options.examples or WORKS[name].examples)
        data = options.data / work.file if options.data.is_dir() else options.data
        print(name, flush=True)
        compare(work, data.resolve(), options, with_ceiling=name == "gsm8k")


if __name__ == "__main__":
    main()
