"""Finds the settings for new tokens, the embeddings and the LM head that cannot work together, before launch."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from launcher.data.files.listing import OutOfReach
from launcher.data.model.adapter import trainable_token_indices
from launcher.data.model.config import text_config
from launcher.data.model.weights import tensor_shapes
from launcher.data.tokenization.tokenizer import TokenizerFiles
from launcher.recipe.schema import Config
from launcher.recipe.schema.base import exists
from launcher.recipe.schema.model import (
    ADAPTER_CONFIG,
    BASE_RECORD,
    EMBED_TOKENS,
    LM_HEAD,
    VOCABULARY_LAYERS,
    adapter_folder,
    modules_of_adapter,
    usual_name,
)
from launcher.support.files import read_json

_MERGE_FIRST = "merge it into its model with PEFT's merge_and_unload, and give that as recipes.model.name_or_path."


def _tied_head_problems(config: Config) -> Iterator[str]:
    model = config.recipes.model
    tuning = config.recipes.tuning
    trained = tuning.adapted_vocabulary_layers | tuning.saved_vocabulary_layers
    if model.special_tokens and trained == {LM_HEAD}:
        key = "modules_to_save" if tuning.saved_vocabulary_layers else "target_modules"
        yield (
            f"recipes.tuning.{key}: {LM_HEAD} is tied to the embeddings in {model.name_or_path}, so PEFT cannot train "
            f"it apart from the rows of recipes.model.special_tokens. Add {EMBED_TOKENS} there, or remove {LM_HEAD}."
        )
    if model.adapter and exists(model.adapter) and not trained:
        indices = trainable_token_indices(read_json(adapter_folder(model.adapter) / ADAPTER_CONFIG) or {})
        if LM_HEAD in indices and indices[LM_HEAD] != indices.get(EMBED_TOKENS):
            yield f"recipes.model.adapter trains tokens in {LM_HEAD} apart from the embeddings, so {_MERGE_FIRST}"


def _grows(files: TokenizerFiles) -> bool:
    """Tell whether the embeddings need more rows for the new tokens."""
    stored_size = text_config(files.folder).get("vocab_size")
    return bool(stored_size) and files.embedding_size() != stored_size


def _new_token_problems(config: Config) -> Iterator[str]:
    if not config.recipes.model.special_tokens:
        return
    files = TokenizerFiles.of(config)
    settings = text_config(files.folder)
    if _grows(files) and (settings.get("hidden_size_per_layer_input") or settings.get("cross_attention_layers")):
        yield (
            f"recipes.model.special_tokens: {files.name} has no spare rows for them, and cannot be resized: it has "
            "more embeddings than those of its LM head. List unused tokens that its tokenizer already has."
        )


def _is_vocabulary_weight(key: str) -> bool:
    """Tell whether an adapter's tensor is the whole weight of the embeddings or of the LM head."""
    match = re.fullmatch(r"(.*?)(\.token_adapter)?(\.base_layer)?\.weight", key)
    return match is not None and usual_name(match[1]) in VOCABULARY_LAYERS


def _adapter_problems(config: Config, *, tied: bool) -> Iterator[str]:
    """Check that an adapter which trains rows of the vocabulary has the same tokens as this run."""
    adapter = config.recipes.model.adapter
    if not adapter or not exists(adapter):
        return
    folder = adapter_folder(adapter)
    peft_config = read_json(folder / ADAPTER_CONFIG) or {}
    adapted, saved = modules_of_adapter(peft_config)
    if not peft_config.get("trainable_token_indices") and VOCABULARY_LAYERS.isdisjoint(adapted + saved):
        return
    tuning = config.recipes.tuning
    trained = tuning.adapted_vocabulary_layers | tuning.saved_vocabulary_layers
    with_rows = set(trainable_token_indices(peft_config))
    if both := trained & (with_rows | {LM_HEAD} if tied and with_rows else with_rows):
        yield (
            f"recipes.model.adapter trains single tokens, and this run would train all of {min(both)}. Remove that "
            f"from recipes.tuning.modules_to_save or target_modules, or {_MERGE_FIRST}"
        )
    files = TokenizerFiles.of(config)
    tokenizer = files.load()
    theirs = sorted((read_json(folder / "tokenizer.json") or {}).get("added_tokens", ()), key=lambda each: each["id"])
    differing = [each for each in theirs if tokenizer.backend.token_to_id(each["content"]) != each["id"]]
    if differing:
        new = [each for each in theirs if each in differing or each["id"] in tokenizer.new_token_ids]
        listed = json.dumps([each["content"] for each in new], ensure_ascii=False, separators=(",", ":"))
        yield f"recipes.model.adapter was trained with added tokens. Add 'recipes.model.special_tokens={listed}'."
        return
    if adapted and tokenizer.new_token_ids and not (folder / BASE_RECORD).exists():
        yield f"recipes.model.adapter has LoRA on {adapted[0]}, over randomly drawn new rows, so {_MERGE_FIRST}"
    sizes = {shape[0] for key, shape in tensor_shapes(folder).items() if _is_vocabulary_weight(key)}
    if (size := files.embedding_size()) and sizes - {size}:
        yield (
            f"recipes.model.adapter has rows for {max(sizes - {size}):,} tokens, and this run has {size:,}. Give the "
            f"recipes.model.special_tokens that it was resized for. Failing that, {_MERGE_FIRST}"
        )


def vllm_vocabulary_problems(config: Config, *, tied: bool) -> list[str]:
    """Return the problems that the job would have only with vLLM."""
    model = config.recipes.model
    problems = []
    if tied and config.recipes.tuning.unties_head(model.adapter):
        problems.append(
            f"recipes.technique.vllm: vLLM keeps {LM_HEAD} tied to the embeddings of {model.name_or_path}, and this "
            f"run would train them apart. Name both in recipes.tuning.modules_to_save only, or set it to none."
        )
    rollouts = config.recipes.technique.compute_profile().rollouts
    uses_url = rollouts is not None and rollouts.uses_vllm_url
    with suppress(OutOfReach):
        files = TokenizerFiles.of(config) if model.special_tokens and uses_url else None
        if files and (_grows(files) or files.load().new_token_ids):
            problems.append(
                f"recipes.technique.vllm: at vllm_url, vLLM loads {files.name} as published, without "
                "recipes.model.special_tokens. Set it to colocate, or add the tokens in an SFT run and start from its "
                "merged model."
            )
    return problems


def vocabulary_problems(config: Config, *, tied: bool) -> list[str]:
    """Return a message for each problem. What needs a tokenizer that is not accessible here is left to the job."""
    problems = list(_tied_head_problems(config)) if tied else []
    if (rollouts := config.recipes.technique.compute_profile().rollouts) and rollouts.requires_vllm:
        problems += vllm_vocabulary_problems(config, tied=tied)
    with suppress(OutOfReach):
        problems += [*_new_token_problems(config), *_adapter_problems(config, tied=tied)]
    return problems
