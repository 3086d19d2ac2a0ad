"""Secrets stay in memory and in the job's environment. A config holds only `${oc.env:NAME}` in their place."""

import os
import re
from typing import Any

from launcher.recipe.keys import delete_key, get_key, set_key
from launcher.recipe.schema import Config
from launcher.recipe.schema.config import LaunchSettings
from launcher.recipe.schema.evaluation import Asked
from launcher.recipe.schema.technique_judge import JUDGE_KEY
from launcher.support.errors import Refusal
from launcher.support.logs import hide

HUB_TOKEN = "HF_TOKEN"
MLFLOW_SECRETS = ("MLFLOW_TRACKING_TOKEN", "MLFLOW_TRACKING_PASSWORD")
MLFLOW_LOGIN = ("MLFLOW_TRACKING_USERNAME", *MLFLOW_SECRETS)
_HUB_TOKEN_KEY = "recipes.model.hf_access_token"
_LOOKS_LIKE_HUB_TOKEN = re.compile(r"hf_[A-Za-z0-9]{20,}")
_REFERENCE = re.compile(r"\$\{oc\.env:\s*(\w+)\s*(,[^}]*)?\}")
_SECRET_NAME = re.compile(r"(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS|APIKEY|(^|_)(KEY|PAT))(_|$)", re.IGNORECASE)
# Such a variable says where a secret is, or how one is used; it is not the secret.
_ABOUT_A_SECRET = re.compile(r"_(FILE|PATH|DIR|URI|URL|ARN)$|^HF_HUB_DISABLE_", re.IGNORECASE)


def is_secret_variable(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _ABOUT_A_SECRET.search(name)


def hide_hub_tokens(text: str) -> None:
    """Mask what looks like a hub token before anything is parsed, since a slip can put one anywhere."""
    for token in _LOOKS_LIKE_HUB_TOKEN.findall(text):
        hide(token)


def _is_secret(name: str, value: Any) -> bool:
    reference = _REFERENCE.fullmatch(str(value))
    source = reference[1] if reference else ""
    return bool(value) and (is_secret_variable(name) or is_secret_variable(source))


def _secret_slots(tree: dict[str, Any]) -> dict[str, str]:
    """Each key that holds a secret, with the job's variable for it."""
    variables = tree["env_vars"] if isinstance(tree.get("env_vars"), dict) else {}
    slots = {f"env_vars.{name}": name for name, value in variables.items() if _is_secret(str(name), value)}
    return slots | ({_HUB_TOKEN_KEY: HUB_TOKEN} if get_key(tree, _HUB_TOKEN_KEY) else {})


def secret_keys(tree: dict[str, Any]) -> list[str]:
    return list(_secret_slots(tree))


def take_secrets(tree: dict[str, Any]) -> dict[str, str]:
    """Put a reference in place of each secret in an unvalidated config, and return the values taken out."""
    typed = {}
    for key, variable in _secret_slots(tree).items():
        value = str(get_key(tree, key)).strip()
        if reference := _REFERENCE.fullmatch(value):
            variable = reference[1]
            if reference[2] and not os.environ.get(variable):  # The reference has a default, as in `${oc.env:A,null}`.
                value = reference[2][1:].strip(" '\"")
                if value in ("", "null"):
                    delete_key(tree, key)
                    continue
                typed[variable] = value
        else:
            typed[variable] = value
        hide(typed.get(variable) or os.environ.get(variable, ""))
        set_key(tree, key, f"${{oc.env:{variable}}}")
    for name in (HUB_TOKEN, JUDGE_KEY, *MLFLOW_SECRETS):
        hide(os.environ.get(name, ""))
    return typed


def secret_references(config: Config) -> dict[str, str]:
    """The job's secret variables, each with the variable on this machine that supplies it."""
    technique = config.recipes.technique
    judged = (technique.name == "rlaif" and technique.judge.url) or Asked(config.recipes).needs_judge_key
    passed_on = [HUB_TOKEN, *([JUDGE_KEY] if judged else [])]
    passed_on += MLFLOW_LOGIN if config.recipes.exp_manager.mlflow else ()
    references = {name: name for name in passed_on if os.environ.get(name)}
    tree = config.model_dump(include={"env_vars": True, "recipes": {"model"}})
    for key, variable in _secret_slots(tree).items():
        if reference := _REFERENCE.fullmatch(get_key(tree, key)):
            references[variable] = reference[1]
    return references


def plain_variables(config: LaunchSettings) -> dict[str, str]:
    """The `env_vars` that may be written down."""
    return {name: value for name, value in config.env_vars.items() if not _is_secret(name, value)}


def resolve_secrets(config: Config) -> dict[str, str]:
    """The values of the job's secret variables, for a backend to pass on without writing them down."""
    known = {**os.environ, **config._typed_secrets}
    references = secret_references(config)
    if missing := sorted({source for source in references.values() if not known.get(source)}):
        raise Refusal(*(f"The recipe's secret comes from {name}, which is not set. Export it." for name in missing))
    return {variable: known[source] for variable, source in references.items()}


def hub_token(config: Config) -> str | None:
    """The token for the hub; None leaves the choice to the hub client, which knows of `hf auth login`."""
    source = secret_references(config).get(HUB_TOKEN, HUB_TOKEN)
    return config._typed_secrets.get(source) or os.environ.get(source) or os.environ.get(HUB_TOKEN) or None
