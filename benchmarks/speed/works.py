"""The four pieces of work, as Hyperlaunch's overrides. Peers get the tokens that those give."""

import csv
import json
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

BATCH, RANK, LEARNING_RATE = 8, 16, 2e-4
GROUP_SIZE, PROMPTS_A_STEP, NEW_TOKENS = 8, 4, 96
COMPLETIONS_FILE = "completions.jsonl"


@dataclass(frozen=True)
class Work:
    technique: str
    file: str
    examples: int
    trl_micro_batch: int  # The fastest on a CPU, as `--tune` finds it.
    overrides: tuple[str, ...] = ()

    @property
    def first_timed_step(self) -> int:
        """The first step warms up. It counts in DPO, where it holds all our reference passes, and in GRPO."""
        return 1 if self.technique in ("sft", "distill") else 0


WORKS = {
    "gsm8k": Work("sft", "messages_gsm8k_chat.jsonl", 24, 2),
    "banking77": Work("sft", "csv_banking77_train.csv", 16, 1),
    "dpo": Work("dpo", "preference_rasbt.json", 32, 2),
    "grpo": Work("rlvr", "gsm8k_train.jsonl", PROMPTS_A_STEP, 4),
}


def _with_labels_in_the_prompt(source: Path, count: int, folder: Path) -> Path:
    with source.open(newline="") as file:
        rows = list(csv.DictReader(file))
    labels = ", ".join(sorted({row["category"] for row in rows}))
    system = {"role": "system", "content": f"Answer with the customer's intent, one of: {labels}"}
    chats = (
        [system, {"role": "user", "content": row["text"]}, {"role": "assistant", "content": row["category"]}]
        for row in random.Random(0).sample(rows, count)  # The file is sorted by label.
    )
    (folder / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return folder / "chats.jsonl"


def overrides_of(work: Work, data: Path, model: str, dtype: str, folder: Path) -> list[str]:
    data = _with_labels_in_the_prompt(data, work.examples, folder) if data.suffix == ".csv" else data
    settings = {
        "model.name_or_path": model,
        "model.dtype": dtype,
        "tuning.rank": RANK,
        "data.train": data,
        "data.limit": work.examples,
        "training.global_batch_size": BATCH,
        "training.learning_rate": LEARNING_RATE,
        "training.epochs": 1,
        "training.schedule": "constant",
        "training.warmup_steps": 0,
        "training.shuffle": "false",
        "trainer.devices": 1,
        "exp_manager.show_sample": "false",
    }
    if work.technique == "rlvr":
        reward = shutil.copy(Path(__file__).with_name("reward.py"), folder)
        prompts = min(PROMPTS_A_STEP, work.examples)
        settings |= {"training.global_batch_size": prompts, "technique.rewards": f"[{reward}:noted_variety]"}
        settings |= {"technique.group_size": GROUP_SIZE, "technique.max_new_tokens": NEW_TOKENS}
    values = (f"recipes.{key}={value}" for key, value in settings.items())
    return [f"technique={work.technique}", "tuning=lora", f"base_results_dir={folder}", *values, *work.overrides]
