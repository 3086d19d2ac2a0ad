"""The planner's peak against the real loop: traced on fake tensors, and really allocated on small models.

python -m benchmarks.planner_memory [WORD]     only the cases whose name has WORD
"""

import logging
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

from tests.planning.cases import SMALL_CASES, Case

GIB = 2**30
DENSE = {  # With the number of ranks that full tuning is sharded over.
    "meta-llama/Llama-3.2-1B-Instruct": 4,
    "Qwen/Qwen2.5-3B-Instruct": 4,
    "meta-llama/Llama-3.1-8B-Instruct": 8,
    "Qwen/Qwen3-32B": 16,
    "meta-llama/Llama-3.3-70B-Instruct": 32,
}
# With two depths to trace, a whole number of the layers' periods apart; or one depth, to compare at.
OTHERS = {
    "mistralai/Mistral-7B-Instruct-v0.1": (3, 4),
    "tiiuae/falcon-7b": (3, 4),
    "mistralai/Mixtral-8x7B-Instruct-v0.1": (3, 4),
    "openai/gpt-oss-20b": (4, 6),
    "meta-llama/Llama-4-Scout-17B-16E-Instruct": (4,),
    "meta-llama/Llama-3.2-11B-Vision-Instruct": (5,),
    "google/gemma-4-31B-it": (6,),
    "google/gemma-4-26B-A4B-it": (6,),
    "google/gemma-4-E4B-it": (9,),
    "Qwen/Qwen3.5-9B": (4,),
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": (7,),
    "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16": (4,),
}


def _traced_cases() -> Iterator[tuple[str, Case, tuple[int, ...]]]:
    for model, shards in DENSE.items():
        for case in (
            Case(model, "full", checkpointing=False),
            Case(model, "full", shards, 8192, replicas=2),
            Case(model, "lora", length=512, sequences=8, checkpointing=False),
            Case(model, "lora", 8, 32768),
            Case(model, "qlora", 2),
            Case(model, "dora", 4, 4096),
        ):
            yield "dense", case, (3, 4)
    for model, depths in OTHERS.items():
        length = 1024 if "Qwen3.5" in model else 8192  # Its scan is a Python loop, which is slow to trace.
        shape = {"num_kv_shared_layers": 3} if "E4B" in model else {}
        for case in (
            Case(model, "full", 16, length, shape=shape),
            Case(model, "lora", 8, length, checkpointing=False, shape=shape),
            Case(model, "qlora", 1, length // 2, shape=shape),
        ):
            yield "other", case, depths


def _rows(word: str, folder: Path) -> Iterator[tuple[str, str, float, float]]:
    for group, case, depths in _traced_cases():
        if word in str(case) and len(depths) == 2:
            yield group, str(case), case.predicted(folder), case.extrapolated(folder, *depths)
        elif word in str(case):
            cut = case.with_layers(depths[0])
            yield group, f"{case}, {depths[0]} layers", cut.predicted(folder), max(cut.traced(folder).values())
    for case in SMALL_CASES:
        if word in f"small {case}":
            yield "allocated", f"small {case}", case.predicted(folder), case.allocated(folder)


def main() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    errors: dict[str, list[float]] = {}
    print("| Case | Predicted, GiB | Loop, GiB | Error |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for group, name, predicted, measured in _rows(" ".join(sys.argv[1:]), Path(folder)):
            errors.setdefault(group, []).append(error := predicted / measured - 1)
            print(f"| {name} | {predicted / GIB:.2f} | {measured / GIB:.2f} | {error:+.1%} |", flush=True)
    for group, values in errors.items():
        mean = sum(map(abs, values)) / len(values)
        print(f"{group}: {len(values)} cases, from {min(values):+.1%} to {max(values):+.1%}, mean size {mean:.1%}")


if __name__ == "__main__":
    main()
