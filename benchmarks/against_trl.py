"""Hyperlaunch and TRL side by side: the same model, examples, order and precision, each in a fresh process.

python -m benchmarks.against_trl GSM8K.jsonl [--examples 32]
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, RANK, LEARNING_RATE = 8, 16, 2e-4


def _tuned(micro_batch: int) -> dict[str, Any]:
    sizes = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": BATCH // micro_batch}
    return {"activation_checkpointing": False, "padding_free": micro_batch > 1, "max_length": None, **sizes}


TRL_SETTINGS = {"TRL, defaults": {}} | {f"TRL, {size} x {BATCH // size}": _tuned(size) for size in (1, 2, 4)}


def _overrides(data: str, examples: int, folder: str) -> list[str]:
    return [
        f"recipes.model.name_or_path={MODEL}",
        "recipes.model.dtype=float32",
        f"recipes.tuning.rank={RANK}",
        f"recipes.data.train={data}",
        f"recipes.data.limit={examples}",
        f"recipes.training.global_batch_size={BATCH}",
        f"recipes.training.learning_rate={LEARNING_RATE}",
        "recipes.training.epochs=1",
        "recipes.training.schedule=constant",
        "recipes.training.warmup_steps=0",
        "recipes.training.shuffle=false",
        "recipes.exp_manager.show_sample=false",
        f"base_results_dir={folder}",
    ]


def _run_hyperlaunch(overrides: list[str]) -> list[dict[str, Any]]:
    from launcher.api import launch, load

    run = launch(load(overrides))
    log = list(run.logs(follow=True))
    if run.status().state != "finished":
        sys.exit("\n".join(log))
    return run.metrics()


def _run_trl(overrides: list[str], settings: dict[str, Any], folder: str) -> list[dict[str, Any]]:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    from launcher.api import load
    from launcher.data.prepare import prepare

    train = prepare(load(overrides)).train
    sequences = [train[index].sequences[0] for index in range(len(train))]
    records = [{"input_ids": s.ids.tolist(), "completion_mask": s.trained.astype(int).tolist()} for s in sequences]
    rows: list[dict[str, Any]] = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.started = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            tokens = int(train.lengths[len(rows) * BATCH :][:BATCH].sum())
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
            peak = torch.cuda.max_memory_allocated() / 2**30 if torch.cuda.is_available() else peak
            rows.append({"seconds": time.perf_counter() - self.started, "tokens": tokens, "peak_memory_gib": peak})

    # Only what makes the runs comparable, or lets TRL run in float32 at all.
    common = {"use_cpu": not torch.cuda.is_available(), "bf16": False, "train_sampling_strategy": "sequential"}
    common |= {"learning_rate": LEARNING_RATE, "lr_scheduler_type": "constant", "num_train_epochs": 1}
    common |= {"completion_only_loss": True, "logging_steps": 1, "save_strategy": "no", "report_to": "none"}
    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        SFTConfig(folder, **common, **settings),
        train_dataset=Dataset.from_list(records),
        peft_config=LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Clock()],
    )
    trainer.train()
    return [row | {"loss": logged["loss"]} for row, logged in zip(rows, trainer.state.log_history, strict=False)]


def _matmul_flops_per_second() -> float:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    size = 8192 if device == "cuda" else 2048
    matrix, best = torch.randn(size, size, device=device), float("inf")
    for _ in range(12):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        best = min(best, time.perf_counter() - started)
    return 2 * size**3 / best


def _needed_flops_per_token(overrides: list[str]) -> float:
    """The frozen matrices, forward and backward: the blocks at each token, and the head at each label."""
    from transformers import AutoConfig

    from launcher.api import load
    from launcher.data.prepare import prepare

    train, shape = prepare(load(overrides)).train, AutoConfig.from_pretrained(MODEL)
    attention = 2 * shape.head_dim * (shape.num_attention_heads + shape.num_key_value_heads)
    blocks = shape.num_hidden_layers * shape.hidden_size * (attention + 3 * shape.intermediate_size)
    labelled = train.trained_counts[BATCH:].sum() / train.lengths[BATCH:].sum()
    return float(4 * (blocks + labelled * shape.vocab_size * shape.hidden_size))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="GSM8K, in any form that Hyperlaunch reads")
    parser.add_argument("--examples", type=int, default=32)
    parser.add_argument("--only", help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        overrides = _overrides(options.data, options.examples, folder)
        if options.only:
            settings = TRL_SETTINGS.get(options.only)
            print(
                json.dumps(_run_hyperlaunch(overrides) if settings is None else _run_trl(overrides, settings, folder))
            )
            return
        matmul = _matmul_flops_per_second()
        ceiling = matmul / _needed_flops_per_token(overrides)
    print(f"Matmul: {matmul / 1e9:.0f} GFLOP/s, a ceiling of {ceiling:.0f} tokens/s. The first step is not timed.")
    print(f"{'':<32}{'tokens/s':>9}{'of ceiling':>12}{'peak GiB':>10}{'first loss':>12}{'last loss':>11}")
    for name in ("Hyperlaunch", *TRL_SETTINGS):
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--only", name]
        child = subprocess.run(command, capture_output=True, text=True, check=False)
        if child.returncode:
            sys.exit(child.stderr)
        rows = json.loads(child.stdout.splitlines()[-1])
        speed = sum(row["tokens"] for row in rows[1:]) / sum(row["seconds"] for row in rows[1:])
        figures = f"{rows[-1]['peak_memory_gib']:>10.2f}{rows[0]['loss']:>12.4f}{rows[-1]['loss']:>11.4f}"
        print(f"{name:<32}{speed:>9.0f}{speed / ceiling:>12.0%}{figures}", flush=True)


if __name__ == "__main__":
    main()
