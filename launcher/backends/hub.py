"""Check that a job can download its model from the Hugging Face Hub, and pin the model to one commit."""

from pathlib import Path

from launcher.backends.registry import backend_for
from launcher.data.files.listing import OutOfReach
from launcher.data.fingerprints import loads_a_model
from launcher.data.model.s3 import local_adapter
from launcher.recipe.saved import with_overrides
from launcher.recipe.schema import Config
from launcher.recipe.schema.model import ADAPTER_CONFIG, Model, is_commit, is_hub_model
from launcher.recipe.schema.techniques.base import TEACHER_PINNED_KEY
from launcher.recipe.secrets import has_own_secret, hub_token, variable_value
from launcher.recipe.teacher import naming_the_teacher, teacher_config
from launcher.support.errors import Refusal
from launcher.support.files import read_json

_TIMEOUT_SECONDS = 5
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE")


def _is_offline(config: Config) -> bool:
    return config.env_vars.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on")


def _shares_home(config: Config) -> bool:
    """Return whether the job sees this home folder, with its model cache and the token of `hf auth login`."""
    backend = backend_for(config)
    return backend.is_local or (backend.shares_disks and not config.container)


def _unknown_revision_error(model: Model) -> Refusal:
    revision = model.revision or "main"
    return Refusal(f"recipes.model.revision: {model.name_or_path} has no branch, tag or commit {revision}.")


def check_hub_access(config: Config) -> tuple[str, ...]:
    """Refuse a model or a teacher that the job's own token cannot read. Returns what could not be checked."""
    unchecked = _check_model_access(config)
    if teacher := teacher_config(config):
        with naming_the_teacher():
            unchecked += _check_model_access(teacher)
    return unchecked


def _check_model_access(config: Config) -> tuple[str, ...]:
    model = config.recipes.model
    name = model.name_or_path
    is_path = name.startswith(("/", ".", "~")) or name.count("/") > 1
    if backend_for(config).is_local or not loads_a_model(config) or is_path or _is_offline(config):
        return ()
    unchecked = (f"access to {name} on the hub",)
    if config.dry_run or has_own_secret(config):  # Only the job can read the token in that secret.
        return unchecked

    from huggingface_hub import HfApi
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    token: str | bool | None = hub_token(config) or None
    if not token and not _shares_home(config):
        token = False  # With None, the client would use the saved token, which the job lacks.
    try:
        api = HfApi(endpoint=variable_value(config, "HF_ENDPOINT"))
        api.auth_check(name, token=token)
        if model.revision:
            api.model_info(name, revision=model.revision, token=token)
    except RevisionNotFoundError:
        raise _unknown_revision_error(model) from None
    except GatedRepoError:
        cause = "The token's account has no access" if token else "The job has no token"
        raise Refusal(
            f"recipes.model.name_or_path: {name} is gated. {cause}: "
            f"accept the terms at https://huggingface.co/{name} and export HF_TOKEN from that account."
        ) from None
    except RepositoryNotFoundError:
        raise Refusal(
            f"recipes.model.name_or_path: the hub has no {name} that the job may read. Check the name, and export "
            "HF_TOKEN for a private model. Give a folder on the cluster by its absolute path."
        ) from None
    except Exception:  # Offline, or the hub is down: the nodes may still reach it, or have the model already.
        return unchecked
    return ()


def _commit_on_hub(config: Config) -> str | None:
    import huggingface_hub as hub
    from huggingface_hub.errors import RevisionNotFoundError

    if _is_offline(config):
        return None
    model = config.recipes.model
    name = model.name_or_path
    token = hub_token(config)
    endpoint = variable_value(config, "HF_ENDPOINT")
    try:
        # One request first: the hub's own download would go on retrying where there is no network.
        url = hub.hf_hub_url(name, "config.json", revision=model.revision, endpoint=endpoint)
        hub.get_hf_file_metadata(url, token=token, timeout=_TIMEOUT_SECONDS)
        # A download by the branch's name notes its commit in the cache, where a later offline launch looks for it.
        path = hub.hf_hub_download(name, "config.json", token=token, revision=model.revision, endpoint=endpoint)
    except RevisionNotFoundError:
        raise _unknown_revision_error(model) from None
    except Exception:  # Offline, gated or misspelled: `check_hub_access` tells which.
        return None
    return Path(path).parent.name


def _commit_in_cache(config: Config) -> str | None:
    """Return the commit in this machine's model cache, if the job uses that cache."""
    from huggingface_hub import try_to_load_from_cache

    if not _shares_home(config) or any(name in config.env_vars for name in _CACHE_VARIABLES):
        return None
    model = config.recipes.model
    cached = try_to_load_from_cache(model.name_or_path, "config.json", revision=model.revision)
    return Path(cached).parent.name if isinstance(cached, str) else None


def _commit_of_adapter(model: Model) -> str | None:
    """Return the commit that `model.adapter` was trained on, unless the recipe asks for a revision."""
    if model.revision or not model.adapter:
        return None
    try:
        settings = read_json(Path(local_adapter(model.adapter, preview=True)) / ADAPTER_CONFIG) or {}
    except OutOfReach:
        return None
    is_same_model = settings.get("base_model_name_or_path") == model.name_or_path
    return settings["revision"] if is_same_model and is_commit(settings.get("revision")) else None


def with_pinned_revision(config: Config, *, continues: bool = False, earlier_commit: str | None = None) -> Config:
    """Set `model.revision` to a commit, so that every later start of the run loads the same files.

    The config is unchanged in a dry run, or if no commit can be found. A run that `continues` keeps its
    `earlier_commit`. If it recorded none, the cache has what it last loaded.
    """
    model = config.recipes.model
    if config.dry_run or not loads_a_model(config) or not is_hub_model(model.name_or_path) or is_commit(model.revision):
        return config
    commit = earlier_commit or _commit_of_adapter(model)
    if continues:
        commit = commit or _commit_in_cache(config) or _commit_on_hub(config)
    else:
        commit = commit or _commit_on_hub(config) or _commit_in_cache(config)
    if not commit:
        return config
    pinned = {"model": model.name_or_path, "requested": model.revision, "commit": commit}
    return with_overrides(config, {"recipes.model.revision": commit, "recipes.model.pinned": pinned})


def with_pinned_teacher(config: Config, earlier: Config | None) -> Config:
    """Pin a teacher from the Hub to a commit. A run that continues keeps that of its `earlier` config."""
    teacher = teacher_config(config)
    if teacher is None:
        return config
    earlier_teacher = teacher_config(earlier) if earlier else None
    earlier_revision = earlier_teacher.recipes.model.revision if earlier_teacher else None
    with naming_the_teacher():
        teacher = with_pinned_revision(
            teacher,
            continues=earlier is not None,
            earlier_commit=earlier_revision if is_commit(earlier_revision) else None,
        )
    pinned = teacher.recipes.model.pinned
    return with_overrides(config, {TEACHER_PINNED_KEY: pinned.model_dump()}) if pinned else config
