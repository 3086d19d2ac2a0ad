"""Conversions of AWS's values that need arithmetic, or that set several of our keys.

keys.yaml names these functions. Each returns our values by dotted key.
"""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from launcher.recipe.composition.deferred import Deferred, fraction_of_learning_rate, preferred_context_parallel
from launcher.recipe.composition.interpolation import as_literal
from launcher.recipe.composition.layers import Draft, Layer
from launcher.recipe.key_rules import Setting, is_among
from launcher.recipe.keys import get_key
from launcher.recipe.schema.model import ALL_LINEAR
from launcher.recipe.schema.techniques.grpo import GrpoConfig
from launcher.recipe.schema.techniques.judge import BEDROCK
from launcher.recipe.yaml_files import parse_yaml
from launcher.support.errors import Refusal
from launcher.support.store import is_s3

_GPUS_PER_AWS_NODE = 8
_NEMO_PATIENCE = 10  # Its default.
_VERL_PATIENCE = 3  # In AWS's verl recipes.
_VERL_IMPORTANCE_CAP = 2.0  # Its default `rollout_is_threshold`.
_VERL_REWARD_FUNCTION = "compute_score"
_MEGATRON_LINEAR_LAYERS = {"linear_qkv", "linear_proj", "linear_fc1", "linear_fc2", "in_proj"}  # Of Nemotron.
# The judge's prompts in AWS's image, each with our rubric for the same purpose.
_RUBRICS = {
    "/opt/ml/code/verl/cot.jinja": "reasoning",
    "/opt/ml/code/verl/evaluate.jinja": "helpfulness",
    "/opt/ml/code/verl/faithfulness.jinja": "faithfulness",
    "/opt/ml/code/verl/summarize.jinja": "summary",
    "bedrock/RLAIF/PandaLM/prompts/grader.jinja": "helpfulness",
}


@dataclass
class AwsTranslation:
    """What the translation of one draft remembers from one key to the next."""

    draft: Draft
    unused: dict[str, str] = field(default_factory=dict)  # Keys with no meaning here, each with the reason.
    differences: dict[str, str] = field(default_factory=dict)  # Keys that are not carried over, each with its report.
    parts: dict[str, str] = field(default_factory=dict)  # Of values that AWS spreads over several keys.
    tokenizers: list[tuple[str, Any]] = field(default_factory=list)  # Keys that must name the model, with their values.


@dataclass(frozen=True)
class AwsSetting(Setting):
    """A setting in AWS's spelling."""

    translation: AwsTranslation

    @property
    def name(self) -> str:
        """The last two parts of the key, without a list's indices."""
        return ".".join([part for part in self.key.split(".") if not part.isdecimal()][-2:])

    def report_difference(self, what_we_do: str) -> None:
        """Record that this setting can change the result, and is not carried over."""
        self.translation.differences[self.key] = f"{self.name}={str(self.value)[:80]} ({what_we_do})"


def _int_setting(tree: dict[str, Any], key: str, default: int) -> int:
    value = get_key(tree, f"recipes.{key}")
    return default if value in (None, "auto") else int(value)


def _boolean(given: AwsSetting) -> bool:
    if not is_among(given.value, [True, False]):
        raise Refusal(f"{given.key}: should be true or false; got {str(given.value)[:80]!r}.")
    return is_among(given.value, [True])


def val_fraction(given: AwsSetting) -> dict[str, Any]:
    fraction = round(1 - float(given.value), 9)
    return {given.to: Deferred(lambda tree: 0 if get_key(tree, "recipes.data.val") else fraction)}


def times_world_size(given: AwsSetting) -> dict[str, Any]:
    per_gpu = int(given.value)

    def global_batch_size(tree: dict[str, Any]) -> int:
        nodes = _int_setting(tree, "trainer.num_nodes", 1)
        return per_gpu * nodes * _int_setting(tree, "trainer.devices", _GPUS_PER_AWS_NODE)

    return {given.to: Deferred(global_batch_size)}


def context_parallel(given: AwsSetting) -> dict[str, Any]:
    """Carry over the largest of the degrees of Ulysses, ring attention and Megatron. 1 leaves it to the planner."""
    parts = given.translation.parts
    parts[f"degree of {given.key}"] = given.value
    if int(given.value) <= 1:
        given.translation.unused[given.key] = f"1 leaves {given.to} to the planner"
        return {}
    return preferred_context_parallel(lambda: max(int(parts[key]) for key in parts if key.startswith("degree of ")))


def on_or_auto(given: AwsSetting) -> dict[str, Any]:
    """Turn a memory option on. AWS's files spell out that it is off, which leaves it to the planner."""
    if _boolean(given):
        return {given.to: True}
    given.translation.unused[given.key] = f"false leaves {given.to} to the planner"
    return {}


def plus_max_new_tokens(given: AwsSetting) -> dict[str, Any]:
    prompt_tokens = int(given.value)
    one_of_several(given)
    return {given.to: Deferred(lambda tree: prompt_tokens + _int_setting(tree, "technique.max_new_tokens", 0))}


def ratio_to_learning_rate(given: AwsSetting) -> dict[str, Any]:
    return {given.to: fraction_of_learning_rate(float(given.value))}


def adam_betas(given: AwsSetting) -> dict[str, Any]:
    try:
        beta1, beta2 = parse_yaml(given.value, given.key) if isinstance(given.value, str) else given.value
    except (TypeError, ValueError):
        raise Refusal(f"{given.key}: should be a list of two numbers; got {str(given.value)[:80]!r}.") from None
    return {"recipes.training.adam_beta1": beta1, "recipes.training.adam_beta2": beta2}


def rank_or_full(given: AwsSetting) -> dict[str, Any]:
    return {"tuning": "lora", "recipes.tuning.rank": given.value} if int(given.value) else {"tuning": "full"}


def exclude_modules(given: AwsSetting) -> dict[str, Any]:
    """Read PEFT's `exclude_modules`. Towers and routers never get adapters here, and `target_modules` omits experts."""
    names = re.findall(r"[a-z_]+", str(given.value))
    if "experts" in names:
        given.translation.parts["excludes_experts"] = "true"
    if not is_among(names, ["*vision*", "visual", "*audio*", "multi_modal_projector", "router", "experts"]):
        given.report_difference("all the layers in recipes.tuning.target_modules get adapters")
    return {}


def target_modules(given: AwsSetting) -> dict[str, Any]:
    """Read PEFT's `target_modules`. One text is a regular expression, which AWS writes as `.*q_proj.*|.*k_proj.*`."""
    text = str(given.value)
    if not re.fullmatch(r"[\w-]+|\[.*\]", text) and not re.fullmatch(r"(\.\*\w+(\.\*)?\|)+", f"{text}|"):
        raise Refusal(f"{given.key}: this pattern is not supported. Remove the key, and list the layers in {given.to}.")
    names = re.findall(r"\w+(?:[.-]\w+)*", text)
    parts = given.translation.parts
    if parts.get("excludes_experts"):
        names = ["mlp.down_proj" if name == "down_proj" else name for name in names]  # The experts have one too.
        if ALL_LINEAR in names:
            given.report_difference("the experts get adapters too")
    parts["target_modules"] = " ".join(names)
    return {given.to: names}


def target_parameters(given: AwsSetting) -> dict[str, Any]:
    """Add the experts' fused weights to a list of `target_modules`. `all-linear` has them already."""
    names = re.findall(r"[\w.]+", str(given.value))
    if not is_among(names, ["*experts.*"]):
        raise Refusal(f"{given.key}: only experts' weights are supported. Instead, name the layers in {given.to}.")
    modules = given.translation.parts.get("target_modules", ALL_LINEAR).split()
    weights = [name.rpartition(".")[2] for name in names]
    return {} if ALL_LINEAR in modules else {given.to: list(dict.fromkeys([*modules, *weights]))}


def megatron_target_modules(given: AwsSetting) -> dict[str, Any]:
    if not _MEGATRON_LINEAR_LAYERS.issubset(re.findall(r"\w+", str(given.value))):
        given.report_difference("the layers in recipes.tuning.target_modules get adapters, by default all linear ones")
    return {}


def template_variable(given: AwsSetting) -> dict[str, Any]:
    return {f"{given.to}.{given.key.rpartition('.')[2]}": given.value}


def scale_rewards(given: AwsSetting) -> dict[str, Any]:
    """Set `scale_rewards`, unless `auto` already means the same."""
    scales = _boolean(given)

    def value(tree: dict[str, Any]) -> bool | str:
        return "auto" if scales == (get_key(tree, "recipes.technique.loss") != "dr_grpo") else scales

    return {given.to: Deferred(value)}


def one_of_several(given: AwsSetting) -> dict[str, Any]:
    """Set a key of ours for which verl has several. If they disagree, the later wins, and the earlier is reported."""
    parts = given.translation.parts
    earlier_key = parts.get(f"key of {given.to}", given.key)
    if earlier_key != given.key and not is_among(given.value, [parts[given.to]]):
        earlier = AwsSetting(earlier_key, parts[given.to], given.to, given.translation)
        earlier.report_difference(f"{given.name}={given.value} is used")
    parts |= {f"key of {given.to}": given.key, given.to: given.value}
    return {given.to: given.value}


def switched_value(given: AwsSetting) -> dict[str, Any]:
    """Set a number that another key can switch off, whichever of the two comes first."""
    parts = given.translation.parts
    parts[f"value of {given.to}"] = given.value

    def value(_: dict[str, Any]) -> Any:
        is_off = is_among(parts.get(f"switch of {given.to}"), [False])
        return 0 if is_off else as_literal(parts[f"value of {given.to}"])

    return {given.to: Deferred(value)}


def switch(given: AwsSetting) -> dict[str, Any]:
    """Switch the number of `switched_value` on or off."""
    parts = given.translation.parts
    parts[f"switch of {given.to}"] = given.value
    is_on = _boolean(given)
    if value := parts.get(f"value of {given.to}"):
        return switched_value(replace(given, value=value))
    return {} if is_on else {given.to: 0}


def rollout_is(given: AwsSetting) -> dict[str, Any]:
    """Carry over verl's importance sampling. It truncates the weights, and masks them if it has two thresholds."""
    if given.value not in ("token", "sequence"):
        raise Refusal(f"{given.key}: should be token, sequence or null; got {str(given.value)[:80]!r}.")
    parts = given.translation.parts

    def correction(_: dict[str, Any]) -> str:
        return f"{given.value}_{'mask' if parts.get('importance_floor') else 'truncate'}"

    def cap(tree: dict[str, Any]) -> Any:
        is_off = get_key(tree, given.to) in ("auto", "none")  # An override has replaced this setting.
        usual = GrpoConfig.model_fields["importance_cap"].default
        return usual if is_off else parts.get("importance_cap", _VERL_IMPORTANCE_CAP)

    return {given.to: Deferred(correction), "recipes.technique.importance_cap": Deferred(cap)}


def rollout_is_threshold(given: AwsSetting) -> dict[str, Any]:
    """Read `UPPER` or `LOWER_UPPER`. It counts only with `rollout_is`."""
    lower, _, upper = str(given.value).rpartition("_")
    given.translation.parts |= {"importance_floor": lower, "importance_cap": str(float(upper))}
    if lower and float(lower):
        given.report_difference("no weight is masked for being too small")
    return {}


def judge_prompt(given: AwsSetting) -> dict[str, Any]:
    if rubric := _RUBRICS.get(str(given.value)):
        given.report_difference(f"the judge gets Hyperlaunch's own `{rubric}` rubric")
    return {given.to: rubric or given.value}


def custom_script(given: AwsSetting) -> dict[str, Any]:
    """Choose `technique=script`, and suggest Slurm, where AWS runs a custom script."""
    given.translation.draft.implied_layers.append(Layer(options={"cluster": "slurm"}, is_suggestion=True))
    return {"technique": "script", "recipes.technique.entry_script": given.value}


def same_as_the_model(given: AwsSetting) -> dict[str, Any]:
    given.translation.tokenizers.append((given.key, given.value))
    return {}


def _reward(given: AwsSetting, part: str) -> dict[str, Any]:
    """Join the parts of a reward. verl names one by a file and a function in it, or by a preset's name alone."""
    parts = given.translation.parts
    parts[part] = given.value
    name = parts.get("reward_name")
    path = parts.get("reward_file")
    return {"recipes.technique.rewards": [f"{path}:{name or _VERL_REWARD_FUNCTION}" if path else name]}


def reward_name(given: AwsSetting) -> dict[str, Any]:
    return _reward(given, "reward_name")


def reward_file(given: AwsSetting) -> dict[str, Any]:
    return _reward(given, "reward_file")


def _early_stopping(given: AwsSetting, part: str) -> dict[str, Any]:
    """Join the switch for early stopping and its patience. One may be in a file, and the other an override."""
    parts = given.translation.parts
    parts[part] = given.value
    default = _NEMO_PATIENCE if given.key.startswith("recipes.exp_manager.") else _VERL_PATIENCE

    def patience(_: dict[str, Any]) -> Any:
        return None if is_among(parts.get("stops_early"), [False]) else as_literal(parts.get("patience", default))

    return {given.to: Deferred(patience)}


def early_stopping_switch(given: AwsSetting) -> dict[str, Any]:
    _boolean(given)
    return _early_stopping(given, "stops_early")


def early_stopping_patience(given: AwsSetting) -> dict[str, Any]:
    return _early_stopping(given, "patience")


def checkpoint_monitor(given: AwsSetting) -> dict[str, Any]:
    """Keep the best step by the monitored metric. AWS's recipes monitor `step`, which keeps the latest ones."""
    parts = given.translation.parts
    parts[given.key.rpartition(".")[2]] = given.value
    if parts.get("mode", "min") not in ("min", "max"):
        raise Refusal(f"{given.key}: the mode should be min or max.")
    if parts.get("monitor", "step") == "step":
        return {}
    values = {"keep_best": True, "best_metric": parts["monitor"]}
    if "mode" in parts:
        values["greater_is_better"] = parts["mode"] == "max"
    return {f"recipes.exp_manager.{name}": value for name, value in values.items()}


def part_of_evaluation(given: AwsSetting) -> dict[str, Any]:
    given.translation.parts[given.key] = str(given.value)
    return {}


def on_bedrock(given: AwsSetting) -> dict[str, Any]:
    return {given.to: BEDROCK + str(given.value).removeprefix(BEDROCK)}


def results_folder(given: AwsSetting) -> dict[str, Any]:
    key = "recipes.evaluation.copy_to" if is_s3(str(given.value)) else given.to
    return {key: given.value}
