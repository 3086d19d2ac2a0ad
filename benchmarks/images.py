"""Fine-tune SmolVLM-256M-Instruct on drawn pictures: what it learns, and how fast it is against TRL's SFTTrainer.

python -m benchmarks.images accuracy [--pictures 24] [--held-out 12] [OVERRIDE ...]
python -m benchmarks.images speed [--pictures 6] [--epochs 3] [--micro-batch 2] [OVERRIDE ...]
"""

import argparse
import itertools
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from benchmarks.speed.works import BATCH, LEARNING_RATE, RANK
from launcher.api import Run, launch, load

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIDE = 512  # One tile of 64 tokens.
COLORS = ("red", "green", "blue", "yellow")
BINS = {"circle": "north", "square": "south", "triangle": "west"}  # A rule that only the training data has.
HALVES = ("top", "bottom")
QUESTIONS = {
    "color": "Is it red, green, blue or yellow?",
    "shape": "Is it a circle, a square or a triangle?",
    "half": "Is it at the top or the bottom?",
    "bin": "Does it go north, south or west?",
}
CHOICES = {"color": COLORS, "shape": tuple(BINS), "half": HALVES, "bin": tuple(BINS.values())}
Record = dict[str, Any]


def _draw(color: str, shape: str, half: str, generator: random.Random) -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE), tuple(generator.randrange(215, 256) for _ in range(3)))
    size = generator.randrange(130, 230)
    left = generator.randrange(SIDE - size)
    top = generator.randrange(SIDE // 2 - size) + (SIDE // 2 if half == "bottom" else 0)
    right, bottom = left + size, top + size
    canvas = ImageDraw.Draw(image)
    if shape == "triangle":
        canvas.polygon([(left, bottom), (right, bottom), (left + size // 2, top)], color)
    else:
        (canvas.ellipse if shape == "circle" else canvas.rectangle)((left, top, right, bottom), color)
    return image


def drawn_records(folder: Path, name: str, pictures: int) -> list[Record]:
    """Draw pictures of one shape each, and return four questions about each. The text says nothing of the answer."""
    generator = random.Random(name)
    kinds = list(itertools.product(COLORS, BINS, HALVES))
    generator.shuffle(kinds)
    records = []
    for number, (color, shape, half) in zip(range(pictures), itertools.cycle(kinds)):
        _draw(color, shape, half, generator).save(folder / (path := f"{name}-{number}.png"))
        answers = {"color": color, "shape": shape, "half": half, "bin": BINS[shape]}
        for topic, question in QUESTIONS.items():
            turns = [
                {"role": "user", "content": f"<image>{question}"},
                {"role": "assistant", "content": answers[topic]},
            ]
            records.append({"messages": turns, "images": [path], "topic": topic, "swapped": False})
    return records


def _written(path: Path, records: list[Record]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def _overrides(folder: Path, options: Any, **settings: object) -> list[str]:
    settings = {
        "model.name_or_path": MODEL,
        "model.dtype": options.dtype,
        "tuning.rank": RANK,
        "data.train": _written(folder / "train.jsonl", drawn_records(folder, "train", options.pictures)),
        "data.image_max_tokens": 64,
        "training.global_batch_size": BATCH,
        "training.epochs": options.epochs,
        "trainer.devices": 1,
        "exp_manager.show_sample": "false",
        **settings,
    }
    values = (f"recipes.{key}={value}" for key, value in settings.items())
    return ["tuning=lora", f"base_results_dir={folder}", *values, *options.overrides]


def _train(overrides: list[str]) -> Run:
    run = launch(load(overrides))
    log = list(run.logs(follow=True))
    if run.status().state != "finished":
        sys.exit("\n".join(log))
    return run


def _is_right(row: Record) -> bool:
    """The first of the question's choices that the answer names counts, so the base loses nothing by its wording."""
    named = re.search("|".join(CHOICES[row["columns"]["topic"]]), row["prediction"].lower())
    return bool(named and named[0] == row["reference"])


def accuracy(folder: Path, options: Any) -> None:
    """Score new pictures, and as a control the same questions and answers with the next record's picture."""
    held_out = drawn_records(folder, "held-out", options.held_out)
    others = held_out[len(QUESTIONS) :] + held_out[: len(QUESTIONS)]
    swapped = [own | {"images": other["images"], "swapped": True} for own, other in zip(held_out, others, strict=True)]
    settings = {
        "training.learning_rate": 5e-4,
        "evaluation.at_end": "true",
        "evaluation.data": _written(folder / "held-out.jsonl", held_out + swapped),
        "evaluation.metrics": "[exact_match]",
        "evaluation.max_new_tokens": 12,
    }
    outputs = _train(_overrides(folder, options, **settings)).folder.outputs()
    print(f"{'':<28}" + "".join(f"{topic:>8}" for topic in (*QUESTIONS, "all")))
    cases = ("Base model", "base", False), ("Tuned", "model", False), ("Tuned, pictures swapped", "model", True)
    for label, role, is_swapped in cases:
        rows = map(json.loads, next(outputs.path.rglob(f"{role}.jsonl")).read_text().splitlines())
        chosen = [row for row in rows if row["columns"]["swapped"] == is_swapped]
        by_topic = [[row for row in chosen if row["columns"]["topic"] == topic] for topic in QUESTIONS]
        print(
            f"{label:<28}" + "".join(f"{statistics.fmean(map(_is_right, each)):>8.2f}" for each in (*by_topic, chosen))
        )


def speed(folder: Path, options: Any) -> None:
    """Time every step on both sides, the first too. Ours compute the features, as the cache starts empty."""
    settings: dict[str, object] = {
        "training.learning_rate": LEARNING_RATE,
        "training.schedule": "constant",
        "training.warmup_steps": 0,
    }
    settings |= {"training.shuffle": "false", "tuning.train_untrained_tokens": "false"}
    overrides = _overrides(folder, options, **settings)
    started = time.perf_counter()
    run = _train(overrides)
    results = {"Hyperlaunch": (run.metrics(), time.perf_counter() - started)}
    peer = {"micro_batch": options.micro_batch, "adapter": str(run.folder.outputs().model_dir)}
    command = [sys.executable, "-m", "benchmarks.speed.trl_images_peer", json.dumps(peer), *overrides]
    started = time.perf_counter()
    child = subprocess.run(command, capture_output=True, text=True, check=False)
    if child.returncode:
        sys.exit(child.stderr)
    steps = json.loads(child.stdout.rpartition("\nSTEPS ")[2].splitlines()[0])
    results[f"TRL, micro-batch {options.micro_batch}"] = steps, time.perf_counter() - started
    ours, own_total = results["Hyperlaunch"]
    own_seconds = sum(row["seconds"] for row in ours)
    print(
        f"{'':<22}{'steps, s':>10}{'our lead':>10}{'process, s':>12}{'our lead':>10}{'last loss':>11}{'loss gap':>10}"
    )
    for name, (rows, total) in results.items():
        seconds = sum(row["seconds"] for row in rows)
        gap = max(abs(theirs["loss"] - own["loss"]) for theirs, own in zip(rows, ours, strict=True))
        times = f"{seconds:>10.1f}{seconds / own_seconds:>9.2f}x{total:>12.1f}{total / own_total:>9.2f}x"
        print(f"{name:<22}{times}{rows[-1]['loss']:>11.5f}{gap:>10.0e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=("accuracy", "speed"))
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE")
    parser.add_argument("--pictures", type=int, help="to train on (default: 24 for accuracy, and 6 for speed)")
    parser.add_argument("--held-out", type=int, default=12, help="pictures to score")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--micro-batch", type=int, default=2, help="TRL's")
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    options = parser.parse_intermixed_args()
    options.pictures = options.pictures or {"accuracy": 24, "speed": 6}[options.case]
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HYPERLAUNCH_CACHE_DIR": f"{folder}/cache"}
        (accuracy if options.case == "accuracy" else speed)(Path(folder), options)


if __name__ == "__main__":
    main()
