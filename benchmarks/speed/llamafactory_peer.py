"""LLaMA-Factory's SFT, in an environment of its own: `python -m ... MODEL DTYPE MICRO_BATCH ROWS_JSON`."""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset, DatasetDict
from llamafactory.train.tuner import run_exp
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.speed import works
from benchmarks.speed.clock import Clock


def main() -> None:
    model, dtype, micro_batch, rows = sys.argv[1:]
    folder = Path(rows).with_name("llamafactory")
    DatasetDict(train=Dataset.from_list(json.loads(Path(rows).read_text()))).save_to_disk(folder / "tokens")
    # Short of mixed precision, it computes in the type that the weights are stored in.
    AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype)).save_pretrained(folder / "model")
    AutoTokenizer.from_pretrained(model).save_pretrained(folder / "model")
    settings = {"model_name_or_path": str(folder / "model"), "stage": "sft", "do_train": True, "template": "empty"}
    settings |= {"dataset": "tokens", "tokenized_path": str(folder / "tokens"), "output_dir": str(folder / "run")}
    settings |= {"finetuning_type": "lora", "lora_rank": works.RANK, "lora_target": "all"}
    settings |= {"per_device_train_batch_size": int(micro_batch), "disable_gradient_checkpointing": True}
    settings |= {"gradient_accumulation_steps": works.BATCH // int(micro_batch), "disable_shuffling": True}
    settings |= {"learning_rate": works.LEARNING_RATE, "lr_scheduler_type": "constant", "num_train_epochs": 1}
    settings |= {"use_cpu": not torch.cuda.is_available(), "bf16": dtype == "bfloat16"}
    run_exp(settings | {"logging_steps": 1, "save_strategy": "no", "report_to": "none"}, [Clock()])


if __name__ == "__main__":
    main()
