"""Conversions of other trainers' values that need arithmetic, or that depend on the file's other keys.

The tables name these functions. Each returns our values by dotted key.
"""

import os
import re
from pathlib import Path
from typing import Any

from launcher.recipe.composition.deferred import Deferred, fraction_of_learning_rate, preferred_context_parallel
from launcher.recipe.key_rules import is_among
from launcher.recipe.keys import CHOICE_KEYS, get_key
from launcher.recipe.peers.translation import PeerSetting, Values
from launcher.recipe.schema.base import exists
from launcher.recipe.schema.model import ALL_LINEAR
from launcher.support.errors import Refusal
from launcher.support.files import read_json

_SCHEDULE = "recipes.training.schedule"
_WANDB = "recipes.exp_manager.wandb"
_WARMUP_RATIO = "recipes.training.warmup_ratio"
_DPO_METRICS = {
    "rewards/accuracies": "accuracy",
    "rewards/margins": "margin",
    "rewards/chosen": "chosen_reward",
    "rewards/rejected": "rejected_reward",
}


def as_names(value: Any) -> list[str]:
    """Return the items of a list, or of a text with commas between them."""
    items = value if isinstance(value, list) else str(value).split(",")
    return [str(item).strip() for item in items if str(item).strip()]


def positive_integer(given: PeerSetting) -> int:
    if not str(given.value).isdecimal() or not int(given.value):
        raise Refusal(f"should be a whole number above 0; got {str(given.value)[:80]!r}.")
    return int(given.value)


def count(given: PeerSetting) -> Values:
    return {given.to: positive_integer(given)}


def names(given: PeerSetting) -> Values:
    return {given.to: as_names(given.value)}


def template_variables(given: PeerSetting) -> Values:
    if not isinstance(given.value, dict):
        raise Refusal("should hold keys and values.")
    return {f"{given.to}.{name}": value for name, value in given.value.items()}


def rope_scaling(given: PeerSetting) -> Values:
    """Take a type of RoPE scaling, or its keys as in a config.json."""
    return template_variables(given) if isinstance(given.value, dict) else {f"{given.to}.rope_type": given.value}


def batch_factor(given: PeerSetting) -> Values:
    given.file.batch.per_gpu *= positive_integer(given)
    return {}


def batch_divisor(given: PeerSetting) -> Values:
    """Record a parallelism whose GPUs share their examples."""
    given.file.batch.gpus_per_example *= positive_integer(given)
    return {}


def context_parallel(given: PeerSetting) -> Values:
    """Carry over a degree of context parallelism. 1 leaves it to the planner."""
    batch_divisor(given)
    degree = positive_integer(given)
    return preferred_context_parallel(lambda: degree) if degree > 1 else {}


def on_or_auto(given: PeerSetting) -> Values:
    """Turn a memory option on, whichever kind of it the file names. If it is off, the planner decides."""
    return given.file.ignore(given.key) if is_among(given.value, [False]) else {given.to: True}


def gpu_count(given: PeerSetting) -> Values:
    given.file.batch.gpus = positive_integer(given)
    return {}


def packing(given: PeerSetting) -> Values:
    if not given.file.is_on(given.key):
        return given.file.ignore(given.key)
    given.file.batch.packing_key = given.key
    return {}


def same_as_the_model(given: PeerSetting) -> Values:
    if given.value != given.file.given_for(CHOICE_KEYS["model"]):
        raise Refusal("the tokenizer and the config come from the model. Save them in the model's folder.")
    return {}


def _is_prequantized(model: str) -> bool:
    if exists(model):
        config = read_json(Path(model).expanduser() / "config.json") or {}
        return bool(config.get("quantization_config"))
    return bool(re.search(r"(?<![a-z])(awq|gptq)(?![a-z])", model.lower()))


def quantization_bits(given: PeerSetting) -> Values:
    """Choose QLoRA. A checkpoint that is quantized already stays as it is."""
    if _is_prequantized(given.file.model):
        return given.file.ignore(given.key)
    if is_among(given.file.content.get("quantization_method"), ["awq", "gptq"]):
        raise Refusal(
            "AWQ and GPTQ need a checkpoint that is quantized already, and this one does not seem to be. "
            "Add tuning=lora to load it as it is, or tuning=qlora for bitsandbytes."
        )
    if not is_among(given.value, [4]):
        raise Refusal("only 4 bits are supported. Add tuning=qlora for 4 bits, or tuning=lora for 16.")
    return {"tuning": "qlora"}


def alpha_or_twice_the_rank(given: PeerSetting) -> Values:
    if float(given.value):
        return {given.to: given.value}
    return {given.to: Deferred(lambda tree: 2 * int(get_key(tree, "recipes.tuning.rank") or 8))}


def target_modules(given: PeerSetting) -> Values:
    modules = [ALL_LINEAR if name == "all" else name for name in as_names(given.value)]
    if not all(re.fullmatch(r"[\w.-]+", name) for name in modules):
        raise Refusal(f"regular expressions are not supported. Name the layers in {given.to}.")
    return {given.to: modules}


def mixed_precision(given: PeerSetting) -> Values:
    """Choose float32 if the file turns bf16 off and no other 16-bit type on. `auto` is bfloat16 on a GPU."""
    others = ("fp16", "pure_bf16", "bfloat16", "float16")
    if is_among(given.value, [False]) and not any(map(given.file.is_on, others)):
        return {given.to: "float32"}
    return {}


def _has_warmup(given: PeerSetting) -> bool:
    return given.file.given_for(_SCHEDULE) != "constant"  # In transformers, only constant_with_warmup has one.


def warmup_ratio(given: PeerSetting) -> Values:
    return {given.to: given.value} if _has_warmup(given) else given.file.ignore(given.key)


def warmup_steps(given: PeerSetting) -> Values:
    """Translate a number of steps. As in transformers, one below 1 is a ratio, and 0 leaves warmup_ratio to decide."""
    steps = float(given.value)
    if not _has_warmup(given) or (steps < 1 and "warmup_ratio" in given.file.content):
        return given.file.ignore(given.key)
    return {_WARMUP_RATIO: steps} if 0 <= steps < 1 else {given.to: given.value}


def schedule(given: PeerSetting) -> Values:
    if given.value == "constant":
        return {given.to: "constant", _WARMUP_RATIO: 0}
    if given.value == "cosine_with_restarts":  # With its default of one cycle, it never restarts.
        return {given.to: "cosine"}
    name = str(given.value).removesuffix("_with_warmup").removesuffix("_with_min_lr")
    if name not in ("constant", "cosine", "linear"):
        raise Refusal(f"this schedule is not supported. Set {given.to} to cosine, linear or constant.")
    return {given.to: name}


def cosine_floor(given: PeerSetting) -> Values:
    is_cosine = str(given.file.given_for(_SCHEDULE) or "cosine").startswith("cosine")
    return {given.to: given.value} if is_cosine else given.file.ignore(given.key)


def ratio_to_learning_rate(given: PeerSetting) -> Values:
    return {given.to: fraction_of_learning_rate(float(given.value))}


def step_interval(given: PeerSetting) -> Values:
    """Translate "every N steps". Below 1, the value is a fraction of a run whose length is not known yet."""
    steps = float(given.value)
    keys = ("save_strategy",) if given.key == "save_steps" else ("eval_strategy", "evaluation_strategy")
    is_by_steps = all(given.file.content.get(key, "steps") == "steps" for key in keys)
    return {given.to: int(steps)} if steps >= 1 and is_by_steps else given.file.ignore(given.key)


def best_metric(given: PeerSetting) -> Values:
    """Translate the name of a validation metric. TRL's for DPO are under `rewards/`."""
    name = str(given.value).removeprefix("eval_")
    return {given.to: _DPO_METRICS.get(name, name)}


def val_fraction(given: PeerSetting) -> Values:
    if float(given.value) >= 1:
        problem = f"a number of examples is not supported. Give their share of the data as {given.to}."
        return given.file.refuse(given.key, problem, given.to, "recipes.data.val")
    return {given.to: given.value}


def report_to(given: PeerSetting) -> Values:
    values: Values = {}
    for tracker in as_names(given.value):
        if tracker in ("tensorboard", "all"):
            values["recipes.exp_manager.tensorboard"] = True
        elif tracker == "mlflow" and (server := os.environ.get("MLFLOW_TRACKING_URI")):
            values["recipes.exp_manager.mlflow"] = server
        elif tracker == "wandb":
            project = given.file.given_for(_WANDB) or os.environ.get("WANDB_PROJECT")
            values[_WANDB] = project or "huggingface"  # The default of transformers.
        elif tracker != "none":
            given.file.ignore(given.key, "trackers")
    return values


def run_name(given: PeerSetting) -> Values:
    """Name the run in W&B. Without that tracker, the name is only a label."""
    file = given.file
    uses_wandb = file.given_for(_WANDB) or "wandb" in as_names(file.content.get("report_to"))
    key = f"{_WANDB}_run_name"
    return {key: given.value} if uses_wandb and not file.given_for(key) else file.ignore(given.key)


def deepspeed(given: PeerSetting) -> Values:
    """Check that a DeepSpeed config only says how to shard. Its own optimizer or scheduler replaces the trainer's."""
    config = given.value
    if not isinstance(config, dict):
        if not exists(str(config)):
            return given.file.ignore(given.key, "deepspeed_not_read")
        config = read_json(Path(str(config)).expanduser()) or {}
    if config.get("scheduler") or not is_among(get_key(config, "optimizer.type") or "adamw", ["adam", "adamw"]):
        raise Refusal(
            "its config has a scheduler or an optimizer of its own, which would be lost. "
            "Remove the key: the planner chooses the sharding."
        )
    return given.file.ignore(given.key)
