"""Secrets stay in memory and in the job's environment. A config holds only `${oc.env:NAME}` in their place."""

import os
import re
from typing import Any

from launcher.recipe.schema import Config
from launcher.support.errors import Refusal
from launcher.support.logs import hide

HUB_TOKEN = "HF_TOKEN"
_REFERENCE = re.compile(r"\$\{oc\.env:\s*(\w+)\s*(,[^}]*)?\}")
_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS|KEY|APIKEY)(_|$)", re.IGNORECASE)
# Such a variable says where a secret is, or how one is used; it is not the secret.
_ABOUT_A_SECRET = re.compile(r"_(FILE|PATH|DIR|URI|URL|ARN)$|^HF_HUB_DISABLE_", re.IGNORECASE)


def is_secret_variable(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _ABOUT_A_SECRET.search(name)


def _secret_slots(tree: dict[str, Any]) -> list[tuple[dict[str, Any], str, str]]:
    """Each place that holds a secret: its dictionary, its key, and the job's variable for it."""
    recipe, variables = tree.get("recipes"), tree.get("env_vars")
    model = recipe.get("model") if isinstance(recipe, dict) else None
    slots = [(model, "hf_access_token", HUB_TOKEN)] if isinstance(model, dict) and model.get("hf_access_token") else []
    if isinstance(variables, dict):
        slots += [(variables, name, name) for name in variables if is_secret_variable(str(name)) and variables[name]]
    return slots


def take_secrets(tree: dict[str, Any]) -> dict[str, str]:
    """Put a reference in place of each secret in an unvalidated config, and return the values taken out."""
    typed = {}
    for holder, key, variable in _secret_slots(tree):
        value = str(holder[key])
        if reference := _REFERENCE.fullmatch(value):
            variable = reference[1]
        else:
            typed[variable] = value
        hide(typed.get(variable) or os.environ.get(variable, ""))
        holder[key] = f"${{oc.env:{variable}}}"
    hide(os.environ.get(HUB_TOKEN, ""))
    return typed


def secret_keys(tree: dict[str, Any]) -> list[str]:
    return [
        "recipes.model.hf_access_token" if key != name else f"env_vars.{key}" for _, key, name in _secret_slots(tree)
    ]


def secret_references(config: Config) -> dict[str, str]:
    """The job's secret variables, each with the variable on this machine that supplies it."""
    references = {HUB_TOKEN: HUB_TOKEN} if os.environ.get(HUB_TOKEN) else {}
    for holder, key, variable in _secret_slots(config.model_dump()):
        if reference := _REFERENCE.fullmatch(holder[key]):
            references[variable] = reference[1]
    return references


def plain_variables(config: Config) -> dict[str, str]:
    """The `env_vars` that may be written down."""
    return {name: value for name, value in config.env_vars.items() if not (value and is_secret_variable(name))}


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
