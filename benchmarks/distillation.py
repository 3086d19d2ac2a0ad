"""Distillation and SFT's guard against forgetting, on SmolLM2 with LoRA. Each part runs by itself.

python -m benchmarks.distillation DATA_FOLDER teach    # The 360M teaches the 135M: held-out KL before and after.
python -m benchmarks.distillation DATA_FOLDER speed    # A step against TRL's DistillationTrainer.
python -m benchmarks.distillation DATA_FOLDER guard    # Banking77 accuracy, and perplexity on unrelated text.
"""

import argparse
import csv
import json
import os
import random
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.against_trl import HEADER, MODEL, compare
from benchmarks.speed.works import BATCH, Work
from launcher.api import Run, launch, load
from launcher.support.files import read_json

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
INSTRUCTIONS = "alpaca_rasbt.json"
GENERAL_TEXT = "text_tinyshakespeare.txt"  # For the guard.
UNRELATED_TEXT = "text_the_verdict.txt"  # For perplexity. No run trains on it, or is guarded on it.
UNRELATED_CHARACTERS = 6000
# With top_k=1, both trainers sample the same completions, so their losses can be compared.
_SAMPLING = ("on_policy=true", "divergence=reverse_kl", "max_new_tokens=32", "top_k=1")
SPEED_WORKS = {
    "off policy": Work("distill", "messages_gsm8k_chat.jsonl", 2 * BATCH, trl_micro_batch=1),
    "on policy": Work(
        "distill", "gsm8k_train.jsonl", 2 * BATCH, 1, tuple(f"recipes.technique.{each}" for each in _SAMPLING)
    ),
}


def _run(folder: Path, model: str, technique: str, settings: dict[str, Any]) -> Run:
    overrides = [f"recipes.{key}={value}" for key, value in settings.items()]
    run = launch(load([f"model={model}", f"technique={technique}", f"base_results_dir={folder}", *overrides]))
    log = list(run.logs(follow=True))
    if run.status().state != "finished":
        sys.exit("\n".join(log))
    return run


def _training(learning_rate: float) -> dict[str, Any]:
    settings = {"global_batch_size": BATCH, "epochs": 1, "learning_rate": learning_rate}
    return {f"training.{key}": value for key, value in settings.items()} | {"exp_manager.show_sample": "false"}


def teach(options: Any, folder: Path) -> None:
    examples = options.examples or 160
    settings = _training(1e-3) | {
        "technique.teacher": options.teacher,
        "data.train": options.data / INSTRUCTIONS,
        "data.limit": examples,
        "data.val_fraction": 0.2,
        "training.val_at_start": "true",
    }
    run = _run(folder, options.model, "distill", settings)
    state = run.folder.outputs().read_state()
    assert state and state.initial_validation
    after = run.metrics()[-1]
    print(f"{after['step']} steps; {round(examples * 0.2)} held-out examples")
    for name in ("val_kl", "val_sft_loss"):
        print(f"  {name:<13}{state.initial_validation[name]:.4f} before, {after[name]:.4f} after")


def speed(options: Any, _: Path) -> None:
    print(HEADER)
    for name, work in SPEED_WORKS.items():
        print(name, flush=True)
        overrides = (f"recipes.technique.teacher={options.teacher}", *work.overrides)
        sized = replace(work, examples=options.examples or work.examples, overrides=overrides)
        compare(sized, options.data / work.file, options, with_ceiling=False)


def _banking77(source: Path, intents: int, per_intent: int, destination: Path) -> Path:
    """Write the same number of random messages of each of some intents, in a random order."""
    by_intent = defaultdict(list)
    with source.open(newline="") as file:
        for row in csv.DictReader(file):
            by_intent[row["category"]].append({"prompt": row["text"], "completion": row["category"]})
    chance = random.Random(0)
    chosen = chance.sample(sorted(by_intent), intents)
    records = [record for intent in chosen for record in chance.sample(by_intent[intent], per_intent)]
    chance.shuffle(records)
    destination.write_text("".join(json.dumps(record) + "\n" for record in records))
    return destination


def _score(run: Run, metric: str) -> dict[str, Any]:
    scores = (read_json(run.folder.outputs().eval_file) or {})["scores"]
    return next(each["model"] for each in scores if each["metric"] == metric)


def guard(options: Any, folder: Path) -> None:
    per_intent = (options.examples or 400) // options.intents
    train = _banking77(options.data / "csv_banking77_train.csv", options.intents, per_intent, folder / "train.jsonl")
    test = _banking77(options.data / "csv_banking77_test.csv", options.intents, 8, folder / "test.jsonl")
    unrelated = folder / "unrelated.txt"
    unrelated.write_text((options.data / UNRELATED_TEXT).read_text()[:UNRELATED_CHARACTERS])

    def perplexity(model: str) -> float:
        settings = {"evaluation.data": unrelated, "evaluation.base": "none", "data.max_length": 512}
        return float(_score(_run(folder, model, "evaluate", settings), "perplexity")["value"])

    print(f"{options.intents} intents, {per_intent} training messages and 8 test messages of each")
    print(f"  {'Before tuning':<16}perplexity {perplexity(options.model):.2f}", flush=True)
    for weight in options.kl_weights:
        settings = _training(1e-3) | {
            "data.train": train,
            "data.val": _banking77(options.data / "csv_banking77_test.csv", options.intents, 1, folder / "val.jsonl"),
            "technique.kl_weight": weight,
            "technique.kl_data": options.data / GENERAL_TEXT,
            "technique.kl_max_length": 48,
            "training.val_at_start": "false",
            "evaluation.data": test,
            "evaluation.metrics": "accuracy",
            "evaluation.max_new_tokens": 16,
            "evaluation.base": "none",
        }
        run = _run(folder, options.model, "sft", settings)
        accuracy = "accuracy {value:.3f} [{low:.3f}, {high:.3f}]".format(**_score(run, "accuracy"))
        measured = f"perplexity {perplexity(str(run.folder.path)):.2f}, val_kl {run.metrics()[-1]['val_kl']:.4f}"
        print(f"  {f'kl_weight={weight:g}':<16}{measured}, {accuracy}", flush=True)


def main() -> None:
    parts = {"teach": teach, "speed": speed, "guard": guard}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=lambda path: Path(path).resolve(), help="a folder with the public datasets")
    parser.add_argument("part", choices=parts)
    parser.add_argument("--examples", type=int, help="in place of the part's own number")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--teacher", default=TEACHER)
    parser.add_argument("--intents", type=int, default=20, help="guard: how many of the 77 to use")
    parser.add_argument("--kl-weights", type=float, nargs="+", default=[0, 1], help="guard: one run for each")
    parser.add_argument("--runs", type=int, default=1, help="speed: alternate the trainers this often")
    parser.add_argument("--micro-batch", type=int, help="speed: TRL's")
    parser.add_argument("--tune", type=int, nargs="+", metavar="SIZE", help="speed: try these for one step of TRL's")
    parser.set_defaults(dtype="float32", on_gpu=False, llamafactory=None)
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    with TemporaryDirectory() as folder:
        parts[options.part](options, Path(folder))


if __name__ == "__main__":
    main()
