"""Comparing the fingerprints of a run's inputs, as `recipes.run.inputs` and state.json record them."""

from collections.abc import Mapping

from launcher.support.errors import Refusal

DATA = "data"
DATA_ETAGS = "data_etags"
ADAPTER_ETAGS = "adapter_etags"
MODEL_COMMIT = "model_commit"
MODEL_ETAGS = "model_etags"
TEACHER_CONFIG = "teacher_config"
TEACHER_ETAGS = "teacher_etags"
TEACHER_WEIGHTS = "teacher_weights"
TOKENIZER = "tokenizer"
USER_FILES = "user_files"
_ETAGS_OF = {DATA: DATA_ETAGS, "model_weights": MODEL_ETAGS, "adapter": ADAPTER_ETAGS, TEACHER_WEIGHTS: TEACHER_ETAGS}
_DESCRIPTIONS = {
    DATA: "the data",
    DATA_ETAGS: "the remote data (its ETags)",
    "model_weights": "the weights of recipes.model.name_or_path",
    MODEL_ETAGS: "the weights of recipes.model.name_or_path on S3 (their ETags)",
    "model_config": "the config.json of recipes.model.name_or_path",
    TOKENIZER: "the tokenizer or the chat template of recipes.model.name_or_path",
    "adapter": "the weights of recipes.model.adapter",
    ADAPTER_ETAGS: "the weights of recipes.model.adapter on S3 (their ETags)",
    TEACHER_WEIGHTS: "the weights of recipes.technique.teacher",
    TEACHER_ETAGS: "the weights of recipes.technique.teacher on S3 (their ETags)",
    TEACHER_CONFIG: "the config.json of recipes.technique.teacher",
    USER_FILES: "a chat template, reward, tool, callback or rubric file that the recipe names",
}


def changed_inputs(earlier: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """List the inputs that differ, among those that both sides could fingerprint."""
    compared = earlier.keys() & now.keys()
    for content, etags in _ETAGS_OF.items():
        if content in compared:  # The same content gets another ETag when it is uploaded in other parts.
            compared -= {etags}
    if MODEL_COMMIT in compared and earlier[MODEL_COMMIT] == now[MODEL_COMMIT]:
        compared -= {TOKENIZER}  # The hub's cache may hold more of the commit's files than it did.
    return [name for name in _DESCRIPTIONS if name in compared and earlier[name] != now[name]]


def require_same_inputs(earlier: Mapping[str, str], now: Mapping[str, str], *, since: str, advice: str) -> None:
    """Refuse inputs that differ. `since` completes "These inputs have changed since ..."."""
    lines = [f"  {_DESCRIPTIONS[name]}" for name in changed_inputs(earlier, now)]
    if not lines:
        return
    if (was := earlier.get(MODEL_COMMIT)) and now.get(MODEL_COMMIT, was) != was:
        lines.append(f"  the model's revision on the hub: {was} -> {now[MODEL_COMMIT]}")
    raise Refusal("\n".join([f"These inputs have changed since {since}:", *lines, advice]))
