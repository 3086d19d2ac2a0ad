"""`recipes.model` and `recipes.tuning`: the base model, and which of its weights are trained."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from launcher.recipe.schema.base import RUNTIME_ONLY, Section, absolute, as_list, exists, input_path
from launcher.recipe.schema.rope_scaling import RopeScaling
from launcher.support.errors import Refusal
from launcher.support.files import read_json
from launcher.support.store import is_s3

_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
# What rendering a conversation sets itself, in the words of `apply_chat_template` and of the template.
_RESERVED_TEMPLATE_VARIABLES = {
    *("messages", "conversation", "conversations", "tools", "chat_template", "add_generation_prompt"),
    *("continue_final_message", "return_assistant_tokens_mask", "tokenize", "return_dict"),
}
ALL_LINEAR = "all-linear"
ADAPTER_CONFIG = "adapter_config.json"
BASE_RECORD = "base_model.json"  # Beside an adapter that we wrote.
BASE_ROPE = "rope"  # In that file: the keys that RoPE scaling changed in the base model's config.
EMBED_TOKENS = "embed_tokens"
LM_HEAD = "lm_head"
VOCABULARY_LAYERS = frozenset({EMBED_TOKENS, LM_HEAD})  # The two layers that have a row for each token.
TrainVision = Literal["none", "projector", "all"]
_VISION_TOWERS = frozenset({"vision_model", "vision_tower", "visual"})
_VISION_PROJECTORS = frozenset({"connector", "embed_vision", "merger", "multi_modal_projector"})
_USUAL_NAMES = {
    **dict.fromkeys(("wte", "word_embeddings", "embed_in", "tok_embeddings", "embeddings"), EMBED_TOKENS),
    "embed_out": LM_HEAD,
}


def usual_name(module: str) -> str:
    """Return the last part of a module's name. Any architecture's embeddings and LM head get Llama's names."""
    name = module.rpartition(".")[2]
    return _USUAL_NAMES.get(name, name)


def is_vision_module(module: str) -> bool:
    """Tell whether a module is the vision tower or the projector of a model that trains on pictures."""
    return usual_name(module) in _VISION_TOWERS | _VISION_PROJECTORS


def modules_of_adapter(peft_config: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """Return which of the embeddings and the LM head have LoRA in a PEFT adapter, and the modules that it saves."""
    targets = peft_config.get("target_modules")
    adapted = VOCABULARY_LAYERS.intersection(map(usual_name, targets if isinstance(targets, list) else ()))
    names = peft_config.get("modules_to_save") or ()
    saved = {usual_name(name) if usual_name(name) in VOCABULARY_LAYERS else name for name in names}
    if peft_config.get("ensure_weight_tying") and saved & VOCABULARY_LAYERS:  # PEFT then lists only one of the two.
        saved |= VOCABULARY_LAYERS
    return sorted(adapted), sorted(name for name in saved if not is_vision_module(name))


def vision_of_adapter(peft_config: Mapping[str, Any]) -> TrainVision:
    """Return the `tuning.train_vision` that a PEFT adapter was trained with."""
    saved = set(map(usual_name, peft_config.get("modules_to_save") or ()))
    if saved & _VISION_TOWERS:
        return "all"
    return "projector" if saved & _VISION_PROJECTORS else "none"


def adapter_folder(path: str) -> Path:
    """Return the folder of a PEFT adapter, given that folder or a run's."""
    for folder in (Path(path), Path(path, "model")):
        if (folder / ADAPTER_CONFIG).is_file():
            return folder
    raise ValueError(f"{path} holds no {ADAPTER_CONFIG}. A full model goes in recipes.model.name_or_path")


def is_hub_model(name_or_path: str) -> bool:
    return bool(_HUB_ID.fullmatch(name_or_path)) and not exists(name_or_path)


def check_name_or_path(value: str, info: ValidationInfo) -> str:
    return value if is_hub_model(value) or is_s3(value) else input_path(value, info)


def is_jumpstart_id(name: str) -> bool:
    return bool(re.fullmatch(r"[a-z]+-(textgeneration|llm|vlm|reasoning)-[a-z0-9-]+", name))


def is_template_path(chat_template: str) -> bool:
    """Tell whether `model.chat_template` names a file, as opposed to being Jinja source."""
    return "{{" not in chat_template and "{%" not in chat_template


def is_commit(revision: str | None) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}", revision or ""))


def check_template_variables(given: dict[str, Any]) -> dict[str, Any]:
    """Read `false` and `3` as JSON does. They may arrive as text, and to a template any text is true."""
    if reserved := _RESERVED_TEMPLATE_VARIABLES & given.keys():
        raise ValueError(f"cannot set {min(reserved)}. Remove it")
    variables = dict(given)
    for name, value in given.items():
        if isinstance(value, str) and re.fullmatch(r"(?i)true|false|-?(0|[1-9]\d*)(\.\d+)?", value):
            variables[name] = json.loads(value.lower())
    if "enable_thinking" in variables:  # Templates test it with `is false`, which 0 is not.
        if variables["enable_thinking"] not in (True, False):
            raise ValueError("enable_thinking should be true or false")
        variables["enable_thinking"] = bool(variables["enable_thinking"])
    return variables


TemplateVariables = Annotated[dict[str, bool | int | float | str], AfterValidator(check_template_variables)]


class PinnedRevision(Section):
    """The commit that a run's model was pinned to."""

    model: str
    """The Hugging Face id that was pinned."""
    requested: str | None
    """`model.revision` as it was given."""
    commit: str
    """The commit that it stood for at the first launch."""


class Model(Section):
    """The model to start from."""

    name_or_path: str = Field(min_length=1)
    """A Hugging Face Hub id, a folder that holds a transformers model, or its `s3://` prefix or model.tar.gz."""
    revision: str | None = Field(default=None, min_length=1)
    """A branch, tag or commit on the Hub, by default `main`. The first launch replaces it with its commit."""
    pinned: Annotated[PinnedRevision | None, RUNTIME_ONLY] = None
    """Filled in at the first launch, so that the pinned commit does not change the run's name."""
    adapter: str | None = None
    """An earlier run's folder, or a PEFT adapter's, here or on S3. Training continues from it, on the same base."""
    allow_other_base: Annotated[bool, RUNTIME_ONLY] = False
    """Accept `adapter` on other weights than it was trained on, such as a quantized copy of its base."""
    hf_access_token: Annotated[str | None, RUNTIME_ONLY] = None
    """The Hugging Face token, by default from `HF_TOKEN`. Saved files hold only a reference to a variable."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """The compute precision. `auto` is bfloat16 (bf16) on a GPU and float32 on a CPU."""
    chat_template: str | None = None
    """A Jinja chat template, or the path of a file with one, instead of the model's own."""
    chat_template_kwargs: TemplateVariables = Field(default_factory=dict)
    """Variables for the chat template, such as `{enable_thinking: false}`. A record's own win over them."""
    special_tokens: Annotated[list[str], BeforeValidator(as_list)] = Field(default_factory=list)
    """Tokens to add to the tokenizer, such as `["<|plan|>","<|act|>"]`. Their embeddings train, under LoRA too."""
    rope_scaling: RopeScaling | None = None
    """Extend the context window as far as `data.max_length` needs: `auto`, `yarn`, `linear` or `llama3`."""
    trust_remote_code: Annotated[bool, RUNTIME_ONLY] = False
    """Allow the model's repository to run its own Python code."""

    @model_validator(mode="before")
    @classmethod
    def _drop_stale_pin(cls, given: Any) -> Any:
        """Drop the pin of a saved recipe that is reused with another model or revision."""
        if not isinstance(given, dict) or not isinstance(pinned := given.get("pinned"), dict):
            return given
        if given.get("revision") != pinned.get("commit"):
            return given | {"pinned": None}
        if given.get("name_or_path") != pinned.get("model"):
            return given | {"pinned": None, "revision": None}
        return given

    @property
    def requested_revision(self) -> str | None:
        """The revision that the user asked for, before it was pinned."""
        return self.pinned.requested if self.pinned else self.revision

    def unused_keys(self) -> dict[str, str]:
        unused = {} if self.adapter else {"allow_other_base": "there is no model.adapter"}
        if not _HUB_ID.fullmatch(self.name_or_path):
            unused["revision"] = "the model is a folder"
        return unused

    @field_validator("name_or_path")
    @classmethod
    def _check_name_or_path(cls, value: str, info: ValidationInfo) -> str:
        return check_name_or_path(value, info)

    @field_validator("adapter")
    @classmethod
    def _check_adapter(cls, value: str | None, info: ValidationInfo) -> str | None:
        path = value and (value if is_s3(value) else input_path(value, info))
        return str(adapter_folder(path)) if path and exists(path) else path

    @field_validator("special_tokens")
    @classmethod
    def _check_special_tokens(cls, tokens: list[str]) -> list[str]:
        if not all(map(str.strip, tokens)):
            raise ValueError("a token is empty or only white space. Remove it")
        return list(dict.fromkeys(tokens))

    @field_validator("chat_template")
    @classmethod
    def _check_chat_template(cls, value: str | None, info: ValidationInfo) -> str | None:
        if value is None or not is_template_path(value):
            return absolute(value) if value and exists(value) else value
        return input_path(value, info)


class Tuning(Section):
    """Full fine-tuning, or the settings of the adapters."""

    method: Literal["full", "lora", "qlora", "dora"]
    """Full fine-tuning of every weight, or PEFT adapters: LoRA, QLoRA (LoRA on a 4-bit base), or DoRA."""
    rank: int = Field(default=16, ge=1, le=4096)
    """The LoRA rank (`r` in PEFT)."""
    alpha: float = Field(default=32.0, gt=0)
    """The LoRA alpha. The adapters' output is scaled by alpha / rank."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout on the adapters' input. Above 0, the result depends on the parallelism and the micro-batches."""
    target_modules: Annotated[list[str], BeforeValidator(as_list)] = Field(default=[ALL_LINEAR], min_length=1)
    """The modules that get adapters, such as `[q_proj,v_proj]`. `all-linear` leaves out `lm_head`, `embed_tokens`."""
    modules_to_save: Annotated[list[str], BeforeValidator(as_list)] = Field(default_factory=list)
    """Modules that are trained in full beside the adapters, such as `[embed_tokens,lm_head]`."""
    train_untrained_tokens: bool = True
    """Train the embeddings of chat tokens that the data uses and the base model never learned, beside the adapters."""
    train_vision: TrainVision = "none"
    """For data with pictures: also train the `projector`, or `all` of the vision tower with it. They train in full,
    under LoRA too. `true` means `all`. A frozen tower's features are computed once per picture, and cached."""

    @field_validator("train_vision", mode="before")
    @classmethod
    def _accept_booleans(cls, value: Any) -> Any:
        return {"true": "all", "false": "none"}.get(str(value).lower(), value)

    @model_validator(mode="after")
    def _check_no_overlap(self) -> Self:
        both = set(map(usual_name, self.target_modules)) & set(map(usual_name, self.modules_to_save))
        if both and self.uses_adapters:
            raise ValueError(
                f"{min(both)} is in both target_modules and modules_to_save. A module gets an adapter or is trained in "
                "full, so remove it from one of them"
            )
        return self

    @property
    def adapted_vocabulary_layers(self) -> frozenset[str]:
        """Those of `embed_tokens` and `lm_head` that get LoRA."""
        return VOCABULARY_LAYERS.intersection(map(usual_name, self.target_modules if self.uses_adapters else ()))

    @property
    def saved_vocabulary_layers(self) -> frozenset[str]:
        """Those of `embed_tokens` and `lm_head` that are trained in full beside the adapters."""
        return VOCABULARY_LAYERS.intersection(map(usual_name, self.modules_to_save if self.uses_adapters else ()))

    def unties_head(self, adapter: str | None) -> bool:
        """Tell whether an LM head that is tied to the embeddings would come to differ from them.

        The two stay tied if both are trained in full, unless the run continues an adapter in which they are separate.
        """
        if self.saved_vocabulary_layers != VOCABULARY_LAYERS:
            return bool(self.saved_vocabulary_layers or self.adapted_vocabulary_layers)
        saved = (read_json(adapter_folder(adapter) / ADAPTER_CONFIG) or {}) if adapter and exists(adapter) else {}
        adapted, saved_modules = modules_of_adapter(saved)
        return not saved.get("ensure_weight_tying") and not VOCABULARY_LAYERS.isdisjoint(adapted + saved_modules)

    @property
    def uses_adapters(self) -> bool:
        return self.method != "full"

    def require_no_vision(self, model: Model) -> None:
        """Refuse `train_vision` in a job without pictures, unless it may carry an adapter's vision weights on."""
        if self.train_vision != "none" and not model.adapter:
            raise Refusal("recipes.tuning.train_vision needs training data with pictures. Remove the key.")

    def require_able_to_continue(self, adapter: str) -> None:
        """Raise ValueError unless these settings match the adapter. The job checks one that is not accessible here."""
        if not self.uses_adapters:
            raise ValueError(
                "model.adapter needs tuning=lora, qlora or dora. For full tuning, merge it with `hyperlaunch export` "
                "and give that folder as recipes.model.name_or_path"
            )
        if not exists(adapter):
            return
        saved = read_json(adapter_folder(adapter) / ADAPTER_CONFIG) or {}
        if unsupported := [key for key in ("use_rslora", "rank_pattern", "alpha_pattern") if saved.get(key)]:
            raise ValueError(
                f"model.adapter uses {unsupported[0]}, which we do not train. Merge it into its model first"
            )
        needed = {"rank": saved.get("r"), "alpha": saved.get("lora_alpha")}
        overrides = [f"recipes.tuning.{key}={value}" for key, value in needed.items() if getattr(self, key) != value]
        if bool(saved.get("use_dora")) != (self.method == "dora"):
            overrides.append("tuning=dora" if saved.get("use_dora") else "tuning=lora")
        adapted, saved_modules = modules_of_adapter(saved)
        if adapted and saved.get("ensure_weight_tying"):
            raise ValueError(
                "model.adapter shares one LoRA between the embeddings and the LM head (ensure_weight_tying), which we "
                "do not train. Merge it into its model first"
            )
        for key, modules in (("target_modules", adapted), ("modules_to_save", saved_modules)):
            given = getattr(self, key)
            if missing := [name for name in modules if usual_name(name) not in map(usual_name, given)]:
                overrides.append(f"'recipes.tuning.{key}=[{','.join([*given, *missing])}]'")
        if (vision := vision_of_adapter(saved)) != "none" and self.train_vision not in (vision, "all"):
            overrides.append(f"recipes.tuning.train_vision={vision}")
        if overrides:
            raise ValueError(f"model.adapter was trained with other settings. Add {' '.join(overrides)}")

    def unused_keys(self) -> dict[str, str]:
        adapter_keys = [key for key in Tuning.model_fields if key not in ("method", "train_vision")]
        return dict.fromkeys([] if self.uses_adapters else adapter_keys, "full tuning has no adapters")
