"""Fingerprints of a run's inputs, by which a later start tells that one has changed.

Run folders store them, and that of the data is part of a run's identity and name, so their values must not change.
"""

import os
from contextlib import suppress
from pathlib import Path

from launcher.data.cache import content_hash, stable_hash
from launcher.data.files.listing import OutOfReach
from launcher.data.files.sources import (
    TooLargeToDownload,
    fetch_splits,
    is_remote,
    job_splits,
    list_files,
    remote_sources,
)
from launcher.data.image_inputs import image_fingerprints
from launcher.data.model.config import model_config
from launcher.data.model.s3 import find_s3_model, local_adapter, local_model, naming_key
from launcher.data.model.weights import weights_fingerprint
from launcher.data.tokenization.tokenizer import tokenizer_fingerprint
from launcher.recipe.input_changes import (
    ADAPTER_ETAGS,
    DATA,
    DATA_ETAGS,
    MODEL_ETAGS,
    TEACHER_CONFIG,
    TEACHER_ETAGS,
    TEACHER_WEIGHTS,
    TOKENIZER,
    USER_FILES,
)
from launcher.recipe.schema import Config
from launcher.recipe.schema.base import exists
from launcher.recipe.schema.evaluation import NO_MODEL
from launcher.recipe.schema.model import adapter_folder, is_template_path
from launcher.recipe.schema.techniques.base import TEACHER_KEY
from launcher.recipe.teacher import naming_the_teacher, teacher_config
from launcher.support.errors import Refusal
from launcher.support.store import is_s3


def loads_a_model(config: Config) -> bool:
    return config.recipes.technique.job_kind != "script" and config.recipes.model.name_or_path != NO_MODEL


def local_model_folder(config: Config) -> Path | None:
    """Return the model's folder, unless it is on the Hub or only on the cluster. One from S3 may lack its weights."""
    name = config.recipes.model.name_or_path
    if config.recipes.technique.job_kind == "train":  # An evaluation may name an adapter here.
        with suppress(OutOfReach):
            name = local_model(name, preview=True)
    return Path(name).expanduser() if loads_a_model(config) and exists(name) else None


def data_fingerprint_in_job(config: Config) -> str | None:
    """Hash the data's content. It raises if the data cannot be read, since that must not change the run's identity."""
    if not (splits := job_splits(config)):
        return None
    try:
        listings = fetch_splits(config, splits)
    except TooLargeToDownload:
        return None
    hashes = [[content_hash(file.fetch()) for file in listing.files] for listing in listings]
    if images := image_fingerprints(config, splits, listings):
        hashes.append(images)
    if config.recipes.data.shares and config.recipes.technique.job_kind == "train":
        return stable_hash(hashes, listings[0].files_per_source)  # Which file has which weight matters too.
    return stable_hash(hashes)


def data_fingerprint(config: Config) -> str | None:
    """Hash the data's content, whatever its files are named. None if it is not accessible from this machine."""
    try:
        return data_fingerprint_in_job(config)
    except OutOfReach:
        return None


def etags_fingerprint(config: Config) -> str | None:
    """Hash remote data without downloading it. Local files beside it count by their content."""
    splits = job_splits(config)
    if not splits or config.dry_run or not remote_sources(config, splits):
        return None
    try:
        listings = [list_files(config, split) for split in splits]
    except OutOfReach:
        return None
    if any(is_remote(file.name) and not file.etag for listing in listings for file in listing.files):
        return None
    return stable_hash([[file.etag or content_hash(file.fetch()) for file in listing.files] for listing in listings])


def model_fingerprints(folder: Path) -> dict[str, str]:
    settings = model_config(folder)
    for key in ("transformers_version", "_name_or_path"):  # These change whenever the model is saved again.
        settings.pop(key, None)
    found = {
        "model_weights": weights_fingerprint(folder),
        "model_config": stable_hash(settings) if settings else None,
        TOKENIZER: tokenizer_fingerprint(folder),
    }
    return {name: value for name, value in found.items() if value}


def _adapter_fingerprint(adapter: str) -> str | None:
    try:
        return weights_fingerprint(adapter_folder(local_adapter(adapter, preview=True)))
    except OutOfReach:
        return None
    except Refusal:
        raise
    except ValueError:  # It is only on the cluster.
        return None


def _s3_etags(key: str, name: str | None) -> str | None:
    if name and is_s3(name):
        with suppress(OutOfReach), naming_key(key):
            return find_s3_model(name).etags()
    return None


def user_files_fingerprint(config: Config) -> str | None:
    """Hash the technique's files, the callbacks and the chat template file. None unless all are on this machine."""
    named = config.recipes.technique.named_files() | config.recipes.training.named_files()
    paths = [path for _, (path, _) in sorted(named.items())]
    template = config.recipes.model.chat_template
    if template and is_template_path(template):
        paths.append(template)
    if not paths or not all(map(os.path.isfile, paths)):
        return None
    return stable_hash([content_hash(Path(path)) for path in paths])


def teacher_fingerprints(folder: Path) -> dict[str, str]:
    names = {"model_weights": TEACHER_WEIGHTS, "model_config": TEACHER_CONFIG}
    return {names[name]: value for name, value in model_fingerprints(folder).items() if name in names}


def input_fingerprints(config: Config, model_folder: Path | None) -> dict[str, str]:
    """Return the fingerprints of the inputs that are accessible from this machine."""
    adapter = config.recipes.model.adapter
    found = {
        DATA: data_fingerprint(config),
        DATA_ETAGS: etags_fingerprint(config),
        "adapter": _adapter_fingerprint(adapter) if adapter else None,
        USER_FILES: user_files_fingerprint(config),
    }
    if loads_a_model(config):
        found[MODEL_ETAGS] = _s3_etags("recipes.model.name_or_path", config.recipes.model.name_or_path)
        found[ADAPTER_ETAGS] = _s3_etags("recipes.model.adapter", adapter)
    if teacher := teacher_config(config):
        found[TEACHER_ETAGS] = _s3_etags(TEACHER_KEY, teacher.recipes.model.name_or_path)
        with naming_the_teacher():
            found |= teacher_fingerprints(folder) if (folder := local_model_folder(teacher)) else {}
    inputs = {name: value for name, value in found.items() if value}
    return inputs | (model_fingerprints(model_folder) if model_folder else {})
