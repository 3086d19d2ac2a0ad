"""The conversions that only LLaMA-Factory's table needs. Most of them read its dataset_info.json."""

import json
from itertools import islice
from pathlib import Path
from typing import Any

from launcher.recipe.key_rules import is_among
from launcher.recipe.peers import conversions, templates
from launcher.recipe.peers.conversions import as_names
from launcher.recipe.peers.datasets import ALPACA, LIMIT, PAIR, TRAIN, dataset_values, read_dataset
from launcher.recipe.peers.translation import Dataset, PeerFile, PeerSetting, Values
from launcher.recipe.schema.base import exists
from launcher.support.errors import Refusal, did_you_mean
from launcher.support.files import read_json

_INFO = "dataset_info.json"
_IMAGE_FOLDER = "recipes.data.image_folder"
_MAX_COUNTED_BYTES = 2**26  # Of a JSON array, which is read whole.


def _dataset_info(file: PeerFile, to: str) -> tuple[Path, dict[str, Any]]:
    """Return the folder of dataset_info.json, and its content. It is sought from here, and then from the file."""
    name = str(file.content.get("dataset_dir", "data"))
    for folder in (name, str(file.path.parent / name)):
        if exists(f"{folder}/{_INFO}"):
            return Path(folder).expanduser(), read_json(Path(folder, _INFO).expanduser()) or {}
    raise Refusal(
        f"its names are defined in {name[:200]}/{_INFO}, which is not on this machine (looked from {Path.cwd()}). "
        f"Correct dataset_dir, or give the data itself as {to}."
    )


def _choose_columns(dataset: Dataset, entry: dict[str, Any], stage: str | None) -> None:
    """Keep the columns that the entry's formatting reads. The default `query` applies only if it names no columns."""
    pair = PAIR if entry.get("ranking") else {}
    images = {"images": dataset.columns["images"]} if "images" in dataset.columns else {}
    if stage == "pt":
        dataset.columns = {"text": dataset.columns.get("prompt", "instruction")}
        dataset.context = ""
    elif entry.get("formatting") in ("sharegpt", "openai"):
        dataset.use_columns({"messages": "conversations"} | pair | images)
        dataset.context = ""
    else:
        if "columns" not in entry:
            dataset.context = "input"
        elif dataset.context and "prompt" not in dataset.columns:
            dataset.columns["prompt"] = dataset.context
            dataset.context = ""
        dataset.use_columns(({"prompt": "instruction"} | pair if pair else ALPACA) | images)


def _read_datasets(given: PeerSetting) -> list[Dataset]:
    names = as_names(given.value)
    if given.file.content.get("dataset_dir") == "ONLINE":
        return [Dataset(given.key, hub_id=name, context="input", columns=ALPACA) for name in names]
    folder, info = _dataset_info(given.file, given.to)
    found = []
    for name in names:
        if name not in info:
            raise Refusal(f"{folder / _INFO} has no {name[:200]!r}.{did_you_mean(name, info)}")
        dataset = read_dataset(given, f"{given.key}.{name}", info[name])
        dataset.path = dataset.path and str((folder / dataset.path).absolute())
        if isinstance(info[name], dict):
            _choose_columns(dataset, info[name], given.file.content.get("stage"))
        found.append(dataset)
    return found


def _count_records(dataset: Dataset, limit: int) -> int | None:
    """Count a local JSON file's records. None if there are more than `limit`, or if they cannot be counted."""
    path = Path(dataset.path)
    if dataset.hub_id or path.suffix not in (".json", ".jsonl") or not path.is_file():
        return None
    try:
        with path.open("rb") as file:
            is_array = file.read(256).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"[")
            file.seek(0)
            if is_array:
                count = len(json.loads(file.read(_MAX_COUNTED_BYTES)))
            else:
                count = sum(1 for _ in islice(filter(bytes.strip, file), limit + 1))
    except (OSError, ValueError, RecursionError):
        return None
    return count if count <= limit else None


def _limit_of_several(file: PeerFile, found: list[Dataset]) -> Values:
    """Translate max_samples, which limits each dataset. Our limit cuts only the end of all of them."""
    limit = str(file.content.get("max_samples"))
    if len(found) < 2 or not limit.isdecimal() or TRAIN in file.overridden or LIMIT in file.overridden:
        return {}
    *counts, last = [_count_records(dataset, int(limit)) for dataset in found]
    if None not in counts and last is not None:
        return file.ignore("max_samples")
    if None not in counts and file.content["mix_strategy"] == "concat":
        return {LIMIT: sum(filter(None, counts)) + int(limit)}
    problem = f"a limit for each dataset is not supported. Set {LIMIT} to one for all of them, or to null."
    return file.refuse("max_samples", problem)


def _has_images(file: PeerFile) -> bool:
    """Tell whether one of the file's own training datasets has a column of pictures."""
    if TRAIN in file.overridden:
        return False
    try:
        info = _dataset_info(file, TRAIN)[1]
    except Refusal:  # The key `dataset` reports it.
        return False
    entries = [info.get(name) for name in as_names(file.content.get("dataset", ""))]
    columns = [entry.get("columns") for entry in entries if isinstance(entry, dict)]
    return any(isinstance(each, dict) and each.get("images") for each in columns)


def _image_folder(file: PeerFile) -> Values:
    """LLaMA-Factory starts a picture's path at `media_dir`, or else at `dataset_dir`, wherever the data file is."""
    folder = str(file.content.get("media_dir") or _dataset_info(file, TRAIN)[0])
    beside_the_file = str(file.path.parent / folder)
    return {_IMAGE_FOLDER: beside_the_file if not exists(folder) and exists(beside_the_file) else folder}


def media_dir(given: PeerSetting) -> Values:
    return _image_folder(given.file) if _has_images(given.file) else given.file.ignore(given.key)


def vision(given: PeerSetting) -> Values:
    """Translate the two switches together. LLaMA-Factory freezes the tower and the projector by default."""
    file = given.file
    if not _has_images(file):
        return file.ignore(given.key)
    if is_among(file.content.get("freeze_vision_tower"), [False]):
        file.report.notes.append("The vision tower and its projector both train in full, under LoRA too.")
        return {given.to: "all"}
    return {given.to: "projector"} if is_among(file.content.get("freeze_multi_modal_projector"), [False]) else {}


def datasets(given: PeerSetting) -> Values:
    found: list[Dataset] = []
    with given.file.collecting_refusal(given.key, given.to):
        found = _read_datasets(given)
    values = dataset_values(given, found)
    if given.to == TRAIN:
        values |= _limit_of_several(given.file, found) | (_image_folder(given.file) if _has_images(given.file) else {})
    return values


def _has_several_datasets(file: PeerFile) -> bool:
    return len(as_names(file.content.get("dataset", ""))) > 1 and TRAIN not in file.overridden


def max_samples(given: PeerSetting) -> Values:
    limit = conversions.positive_integer(given)
    return {} if _has_several_datasets(given.file) else {given.to: limit}


def mix_strategy(given: PeerSetting) -> Values:
    content = given.file.content
    if given.value == "concat" or not _has_several_datasets(given.file):
        return given.file.ignore("interleave_probs") if "interleave_probs" in content else {}
    if given.value != "interleave_over":
        raise Refusal(f"only concat and interleave_over are supported. Set {given.to}, which repeats smaller sources.")
    equal_shares = [1] * len(as_names(content["dataset"]))
    return {given.to: as_names(content.get("interleave_probs", equal_shares))}


def template(given: PeerSetting) -> Values:
    if given.file.content.get("stage") == "pt":  # Raw text has no template.
        return given.file.ignore(given.key)
    templates.chat_template(given)
    if str(given.value).endswith("_nothink") and "enable_thinking" not in given.file.content:
        return {"recipes.model.chat_template_kwargs.enable_thinking": False}
    return {}


def thinking(given: PeerSetting) -> Values:
    return {f"{given.to}.enable_thinking": given.file.is_on(given.key)}


def packing(given: PeerSetting) -> Values:
    if given.file.content.get("stage") == "pt" and not any(map(given.file.is_on, ("packing", "neat_packing"))):
        problem = "technique=pretrain always joins documents. Add technique=sft to keep them apart."
        return given.file.refuse(given.key, problem, "technique")
    return conversions.packing(given)


def adapter(given: PeerSetting) -> Values:
    if len(as_names(given.value)) > 1:
        raise Refusal(f"only one adapter is supported. Merge the earlier ones into the model, and set {given.to}.")
    if given.file.content.get("stage") == "dpo":
        raise Refusal(
            f"DPO's reference model would include this adapter, unlike in LLaMA-Factory. To allow it, set {given.to}."
        )
    return {given.to: as_names(given.value)[0]}
