"""TRL on the tokens, order and starting adapters of a Hyperlaunch job: `python -m ... SETTINGS_JSON OVERRIDES...`."""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from huggingface_hub import is_offline_mode
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import (
    DistillationConfig,
    DistillationTrainer,
    DPOConfig,
    DPOTrainer,
    GRPOConfig,
    GRPOTrainer,
    SFTConfig,
    SFTTrainer,
)

from benchmarks.speed import works
from benchmarks.speed.clock import Clock
from benchmarks.speed.reward import variety
from launcher.api import load
from launcher.data.examples import Example
from launcher.data.prepare import prepare
from launcher.training.model.adapters import initial_lora_a


class _GivenPairs(DPOTrainer):
    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset


class _SameCompletions(GRPOTrainer):
    """It generates in full, then trains on Hyperlaunch's samples, so that the losses can be compared."""

    recorded: list[list[int]]

    def _generate_single_turn(self, prompt_ids: list[list[int]], *others: Any) -> Any:
        _, *rest = super()._generate_single_turn(prompt_ids, *others)
        return [self.recorded.pop(0) for _ in prompt_ids], *rest


class _GivenAnswers(DistillationTrainer):
    """TRL's trainer always samples. Off policy, this one takes the data's answers instead, and generates nothing."""

    answers: list[list[int]]

    def _generate_single_turn(self, prompt_ids: list[list[int]], *_: Any, **__: Any) -> Any:
        return [self.answers.pop(0) for _ in prompt_ids]


def _distillation_trainer(
    model: Any, config: Any, examples: list[Example], settings: dict[str, Any], parts: dict[str, Any]
) -> Any:
    technique = config.recipes.technique
    teacher = AutoModelForCausalLM.from_pretrained(technique.teacher, dtype=model.dtype)
    sequences = [example.sequences[0] for example in examples]
    prompts = [each.ids if technique.on_policy else each.ids[: each.loss_mask.argmax()] for each in sequences]
    rows = Dataset.from_list([{"prompt": parts["processing_class"].decode(ids)} for ids in prompts])
    beta = {"forward_kl": 0.0, "reverse_kl": 1.0, "jsd": technique.jsd_beta}[technique.divergence]
    sampling = {"max_completion_length": technique.max_new_tokens, "top_k": technique.top_k}
    arguments = DistillationConfig(config.base_results_dir, beta=beta, shuffle_dataset=False, **sampling, **settings)
    if technique.on_policy:
        return DistillationTrainer(model, teacher, arguments, rows, **parts)
    trainer = _GivenAnswers(model, teacher, arguments, rows, **parts)
    trainer.answers = [each.ids[each.loss_mask].tolist() for each in sequences]
    return trainer


def _pair(example: Example) -> dict[str, list[int]]:
    chosen, rejected = example.sequences
    prompt = chosen.ids[: chosen.loss_mask.argmax()].tolist()
    answers = {"chosen_ids": chosen.ids[chosen.loss_mask], "rejected_ids": rejected.ids[rejected.loss_mask]}
    return {"prompt_ids": prompt} | {name: ids.tolist() for name, ids in answers.items()}


def _trainer(config: Any, settings: dict[str, Any]) -> Any:
    recipe, folder, train = config.recipes, config.base_results_dir, prepare(config).train
    examples, name = [train[index] for index in range(len(train))], recipe.model.name_or_path
    # On CUDA, transformers downloads kernels from the hub by default, and fails if it cannot.
    kernels = {"use_kernels": False} if is_offline_mode() else {}
    model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, recipe.model.dtype), **kernels)
    lora = LoraConfig(r=works.RANK, lora_alpha=2 * works.RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    parts = {"peft_config": lora, "processing_class": AutoTokenizer.from_pretrained(name), "callbacks": [Clock()]}
    if recipe.technique.name == "sft":
        sequences = (example.sequences[0] for example in examples)
        rows = [{"input_ids": s.ids.tolist(), "completion_mask": s.loss_mask.astype(int).tolist()} for s in sequences]
        several = settings["per_device_train_batch_size"] > 1
        arguments = SFTConfig(folder, completion_only_loss=True, padding_free=several, max_length=None, **settings)
        return SFTTrainer(model, arguments, train_dataset=Dataset.from_list(rows), **parts)
    if recipe.technique.name == "dpo":
        arguments = DPOConfig(folder, beta=recipe.technique.beta, max_length=None, **settings)
        return _GivenPairs(model, None, arguments, train_dataset=Dataset.from_list([*map(_pair, examples)]), **parts)
    if recipe.technique.name == "distill":
        return _distillation_trainer(model, config, examples, settings, parts)
    groups = defaultdict(list)
    for line in Path(folder, works.COMPLETIONS_FILE).read_text().splitlines():
        prompt, ids = json.loads(line)
        groups[prompt].append(ids)
    sampling = {"num_generations": works.GROUP_SIZE, "max_completion_length": works.NEW_TOKENS}
    arguments = GRPOConfig(folder, shuffle_dataset=False, **sampling, **settings)
    prompts = Dataset.from_list([{"prompt": [{"role": "user", "content": question}]} for question in groups])
    trainer = _SameCompletions(model, variety, arguments, train_dataset=prompts, **parts)
    trainer.recorded = [ids for group in groups.values() for ids in group]
    return trainer


def use_our_initial_adapters(model: Any, seed: int) -> None:
    """Give a PEFT model the adapters that Hyperlaunch starts from, so that the losses can be compared."""
    for name, weight in model.get_base_model().named_parameters():
        if ".lora_A." in name:
            weight.data.copy_(initial_lora_a(name.partition(".lora_A.")[0], weight.shape, seed))


def main() -> None:
    own, config = json.loads(sys.argv[1]), load(sys.argv[2:])
    recipe, micro_batch = config.recipes, own.pop("micro_batch")
    sequences = recipe.training.global_batch_size * getattr(recipe.technique, "group_size", 1)
    settings = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": sequences // micro_batch}
    settings |= {"activation_checkpointing": False, "use_cpu": not torch.cuda.is_available()}
    settings |= {"bf16": recipe.model.dtype == "bfloat16", "train_sampling_strategy": "sequential"}
    settings |= {"learning_rate": works.LEARNING_RATE, "lr_scheduler_type": "constant", "num_train_epochs": 1}
    trainer = _trainer(config, settings | {"logging_steps": 1, "save_strategy": "no", "report_to": "none"} | own)
    use_our_initial_adapters(trainer.model, recipe.run.seed)
    trainer.train()


if __name__ == "__main__":
    main()
