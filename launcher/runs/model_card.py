"""A model's README.md: its base, data, settings and results, and how to load and serve it.

It may be published, so it shows no path, no example from the data, and only settings that cannot hold a secret.
"""

import json
import logging
import re
import shlex
from pathlib import Path
from typing import Any

import yaml

from launcher.recipe.earlier_run import EarlierRun
from launcher.recipe.keys import flatten
from launcher.recipe.schema import Config
from launcher.recipe.schema.base import Section
from launcher.recipe.schema.model import ADAPTER_CONFIG, BASE_RECORD, BASE_ROPE, is_hub_model
from launcher.recipe.template_defaults import saved_system_prompt, saved_template_kwargs
from launcher.runs.outputs import OutputFolder
from launcher.support.files import read_json
from launcher.support.folders import add_file
from launcher.support.logs import redact

logger = logging.getLogger(__name__)
CARD_FILE = "README.md"
GGUF_HAS_NO_TOWER = (
    "The GGUF file holds only the text model, so it takes no pictures. For those, export the merged model and use "
    "transformers or vLLM."
)
_CAUSAL_LM = "AutoModelForCausalLM"
_SECTIONS = ("technique", "tuning", "training")
# Beside the numbers of those sections.
_OTHER_SETTINGS = (
    *("technique.name", "technique.loss", "technique.rewards", "technique.reward_weights", "tuning.method"),
    *("tuning.target_modules", "tuning.modules_to_save", "training.schedule", "data.max_length", "run.seed"),
    *("tuning.train_vision", "data.image_max_tokens"),
    *("technique.teacher", "technique.divergence"),
    *("model.rope_scaling.rope_type", "model.rope_scaling.factor"),
)
Rows = list[list[Any]]


def without_folders(text: str) -> str:
    """Keep only the last part of a path or a URL. A Hub id stays whole."""
    is_path = text.startswith(("/", "~", ".")) or text.count("/") > 1
    return text.rstrip("/").rpartition("/")[2] if is_path else text


def _plain(value: Any) -> str:
    """Write a value on one line, in which Markdown and HTML have no meaning."""
    if isinstance(value, float):
        return f"{value:.4g}"
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    return re.sub(r"[\\`*_\[\]<>|&#!~$:@]", r"\\\g<0>", redact(" ".join(text.split())))


def _code(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}{language}\n{redact(text)}\n{fence}"


def _table(header: list[str], rows: Rows) -> str:
    lines = [header, ["---"] * len(header), *([_plain(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _origin(config: Config) -> tuple[str, str | None, list[str]]:
    """Return the model that a chain of runs began with, its revision, and the names of the runs before this one."""
    name, revision = config.recipes.model.name_or_path, config.recipes.model.revision
    runs: list[EarlierRun] = []
    while (run := EarlierRun.that_wrote(name)) and run not in runs:
        name, revision = run.base_model, run.setting("model.revision")
        runs.insert(0, run)
    return name, revision, [run.folder.name for run in runs]


def _base(config: Config) -> str:
    name, revision, earlier_runs = _origin(config)
    text = f"It was fine-tuned with Hyperlaunch from {_plain(without_folders(name))}"
    if is_hub_model(name):
        text += f", revision {_plain(revision or 'main')}"
    if earlier_runs:
        text += f", by way of the run(s) {_plain(earlier_runs)}"
    if config.recipes.model.adapter:
        text += ", starting from an earlier adapter"
    return f"{text}. The base model's license applies to it."


def _data(outputs: OutputFolder) -> str:
    if not (summary := read_json(outputs.data_file)):
        return "The run recorded no summary of its data."
    names = ("format", "examples", "tokens", "trained_tokens", "dropped", "truncated")
    rows = [[name.replace("_", " ").capitalize(), summary[name]] for name in names]
    if summary.get("images"):
        rows.append(["Distinct pictures", summary["images"]["distinct"]])
    if summary.get("validation"):
        rows.append(["Validation examples", summary["validation"]["examples"]])
    return _table(["Training data", ""], rows)


def _unused_keys(section: Section) -> set[str]:
    """Return the keys that have no effect, in a section and in those within it."""
    unused = set(section.unused_keys())
    for name, child in section:
        if isinstance(child, Section):
            unused |= {f"{name}.{key}" for key in _unused_keys(child)}
    return unused


def _settings(config: Config) -> str:
    recipe = config.recipes
    unused = _unused_keys(recipe)
    if recipe.training.max_steps:
        unused.add("training.epochs")
    rows = []
    for key, value in flatten(recipe.model_dump(mode="json")).items():
        is_number = isinstance(value, int | float) and key.partition(".")[0] in _SECTIONS
        if key == "technique.rewards" and value:
            value = ["AWS Lambda" if reward.startswith("arn:") else without_folders(reward) for reward in value]
        if key == "tuning.train_vision" and value == "none":
            continue
        if key == "technique.teacher":
            value = without_folders(value)
        if (is_number or key in _OTHER_SETTINGS) and key not in unused and value not in (None, []):
            rows.append([key, value])
    return _table(["Setting", "Value"], rows)


def _score(estimate: dict[str, Any] | None) -> Any:
    return "-" if not estimate or estimate["value"] is None else estimate["value"]


def _results(outputs: OutputFolder, step: int | None) -> list[str]:
    """Describe the metrics of the model's step. The evaluation is shown only for the finished model."""
    run_state = outputs.read_state()
    finished_step = run_state.step_of_model if run_state else None
    step = step or finished_step
    row: dict[str, Any] = next((row for row in reversed(outputs.metrics()) if row["step"] == step), {})
    names = [name for name in row if name in ("loss", "reward") or name.startswith("val_")]
    rows = [[without_folders(name), row[name]] for name in names if row[name] is not None]
    parts = [_table([f"At step {step}", ""], rows)] if rows else []
    if step == finished_step and (scores := (read_json(outputs.eval_file) or {}).get("scores")):
        rows = [
            [*(without_folders(each[key]) for key in ("source", "metric")), each["examples"]]
            + [_score(each[role]) for role in ("model", "base")]
            for each in scores
        ]
        parts.append(_table(["Evaluation", "Metric", "Examples", "Trained model", "Base"], rows))
    return parts or ["The run recorded no metrics for this step."]


def _gguf_usage(config: Config, outputs: OutputFolder, name: str) -> list[str]:
    server = ["llama-server", "--model", f"./{name}", "--jinja"]
    if variables := saved_template_kwargs(outputs.model_dir) | config.recipes.model.chat_template_kwargs:
        server += ["--chat-template-kwargs", json.dumps(variables)]
    return [
        *([GGUF_HAS_NO_TOWER] if outputs.has_images() else []),
        "In this folder, serve it with llama.cpp or with Ollama:",
        _code(f"{shlex.join(server)}\n\nollama create my-model\nollama run my-model", "sh"),
    ]


def _loading_code(config: Config, folder: Path, location: str, auto_class: str, with_images: bool = False) -> str:
    """Return the Python that loads `model`, and `tokenizer` or `processor`, from `location`, a copy of `folder`."""
    variable, loader = ("processor", "AutoProcessor") if with_images else ("tokenizer", "AutoTokenizer")
    rope = (read_json(folder / BASE_RECORD) or {}).get(BASE_ROPE)
    model = config.recipes.model
    trust = ", trust_remote_code=True" if model.trust_remote_code else ""
    arguments = json.dumps(location) + trust
    if not (folder / ADAPTER_CONFIG).exists():
        imports = f"from transformers import {auto_class}, {loader}"
        loading = f"model = {auto_class}.from_pretrained({arguments})"
    elif auto_class == _CAUSAL_LM and not rope:
        imports = "from peft import AutoPeftModelForCausalLM\nfrom transformers import AutoTokenizer"
        loading = f"model = AutoPeftModelForCausalLM.from_pretrained({arguments})"
    else:  # PEFT has no Auto class for it, or would load the base without its RoPE scaling.
        classes = f"AutoConfig, {auto_class}" if rope else auto_class
        imports = f"from peft import PeftModel\nfrom transformers import {classes}, {loader}"
        is_on_hub = is_hub_model(model.name_or_path)
        base = json.dumps(model.name_or_path if is_on_hub else "path/to/the/base/model")
        revision = f", revision={json.dumps(model.revision)}" if is_on_hub and model.revision else ""
        base_arguments = f"{base}{revision}{trust}"
        loading = ""
        if rope:
            loading += f"config = AutoConfig.from_pretrained({base_arguments})\n"
            loading += f"config.get_text_config().update({rope!r})  # It was trained with this RoPE scaling.\n"
            base_arguments += ", config=config"
        loading += f"base = {auto_class}.from_pretrained({base_arguments})\n"
        if model.special_tokens:
            tokenizer = "processor.tokenizer" if with_images else "tokenizer"
            loading += f"base.resize_token_embeddings(max(len({tokenizer}), len(base.get_input_embeddings().weight)))\n"
        loading += f"model = PeftModel.from_pretrained(base, {json.dumps(location)})"
    return f"{imports}\n\n{variable} = {loader}.from_pretrained({arguments})\n{loading}"


def _transformers_usage(config: Config, folder: Path, location: str, auto_class: str, with_images: bool) -> list[str]:
    if with_images:
        inputs = (
            'processor.apply_chat_template(\n    [{"role": "user", "content": ['
            '{"type": "image", "path": "picture.png"}, {"type": "text", "text": "Describe it."}]}],\n'
            '    add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt",\n)'
        )
    elif config.recipes.technique.data_kind == "text":
        inputs = 'tokenizer("Once upon a time", return_tensors="pt")'
    else:
        inputs = (
            'tokenizer.apply_chat_template(\n    [{"role": "user", "content": "Hello"}], add_generation_prompt=True, '
            'return_dict=True, return_tensors="pt"\n)'
        )
    python = (
        f"{_loading_code(config, folder, location, auto_class, with_images)}\n"
        f"inputs = {inputs}\n"
        f"print({'processor' if with_images else 'tokenizer'}.decode(model.generate(**inputs, max_new_tokens=64)[0]))"
    )
    if (folder / ADAPTER_CONFIG).exists():
        serving = "To serve it over an OpenAI-compatible API, merge it into its base model first:"
        return [
            _code(python, "python"),
            serving,
            _code("hyperlaunch export RUN --output merged\nvllm serve merged", "sh"),
        ]
    return [_code(python, "python"), "Serve it over an OpenAI-compatible API:", _code(f"vllm serve {location}", "sh")]


def model_card(
    config: Config,
    outputs: OutputFolder,
    folder: Path,
    step: int | None,
    repo: str | None,
    auto_class: str = _CAUSAL_LM,
) -> str:
    """Return the card of the model in `folder`, which is from the checkpoint of `step` or else the finished model.

    `auto_class` names the class of transformers that loads the model, or an adapter's base.
    """
    recipe = config.recipes
    gguf = next(folder.glob("*.gguf"), None) if (folder / "Modelfile").exists() else None
    is_adapter = (folder / ADAPTER_CONFIG).exists()
    metadata = {
        "library_name": "gguf" if gguf else "peft" if is_adapter else "transformers",
        "pipeline_tag": "image-text-to-text" if outputs.has_images() and not gguf else "text-generation",
        "tags": [
            "hyperlaunch",
            recipe.technique.name,
            *([recipe.tuning.method] if recipe.tuning.uses_adapters else []),
        ],
    }
    base_model = recipe.model.name_or_path if is_adapter else _origin(config)[0]  # An adapter fits only its own base.
    if is_hub_model(base_model):
        metadata["base_model"] = base_model
    if gguf:
        usage = _gguf_usage(config, outputs, gguf.name)
    else:
        usage = _transformers_usage(config, folder, repo or "path/to/this/folder", auto_class, outputs.has_images())
    system_prompt = saved_system_prompt(outputs.model_dir if gguf else folder) or recipe.data.system_prompt
    if system_prompt and recipe.technique.data_kind != "text":
        usage += ["Its chat template adds this system prompt to a conversation that has none:", _code(system_prompt)]
    parts = [
        f"---\n{yaml.safe_dump(metadata)}---",
        *(f"# {_plain(recipe.run.name)}", _base(config)),
        *("## Use", *usage),
        *("## Results", *_results(outputs, step)),
        *("## Data", _data(outputs)),
        *("## Settings", _settings(config)),
    ]
    return "\n\n".join(parts) + "\n"


def write_model_card(
    config: Config,
    outputs: OutputFolder,
    folder: Path,
    auto_class: str,
    *,
    step: int | None = None,
    repo: str | None = None,
) -> None:
    """Write the card into a model's folder, unless the user has written or edited the one that is there."""
    if not add_file(folder, CARD_FILE, model_card(config, outputs, folder, step, repo, auto_class)):
        logger.info("%s is yours, so it stays as the model card.", folder / CARD_FILE)
