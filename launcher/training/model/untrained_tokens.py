"""Finds the tokens whose embeddings a run trains beside its adapters: those asked for, and those never trained."""

import logging
import math

import numpy as np
import torch

from launcher.data.examples import Dataset, image_table
from launcher.data.tokenization.chat_template import load_template
from launcher.data.tokenization.tokenizer import TokenizerFiles
from launcher.recipe.schema import Config, Recipe
from launcher.recipe.schema.model import EMBED_TOKENS, LM_HEAD
from launcher.training.model.source import ModelSource
from launcher.training.model.starting_adapter import adapter_token_ids
from launcher.training.model.structure import is_tied, vocabulary_layers
from launcher.training.model.trainable_tokens import layers_with_trainable_tokens

logger = logging.getLogger(__name__)
# As a share of a typical row's distance from the mean. The chat tokens of SmolLM2-135M are 0.02 and 0.03 from their
# nearest rows. In its Instruct model, which trained them briefly, they are 0.17 and 0.20 away.
_MAX_UNTRAINED_DISTANCE = 0.07
_MAX_EXAMPLES_READ = 20_000
_CHUNK_ROWS = 4096
_MAX_TOKENS_NAMED = 8


def requested_token_ids(recipe: Recipe, source: ModelSource) -> list[int]:
    """Return the ids of `model.special_tokens`, and of the trainable tokens of `model.adapter`."""
    return sorted({*(source.added_tokens.ids if source.added_tokens else ()), *adapter_token_ids(recipe.model)})


def untrained_rows(weight: torch.Tensor, ids: list[int]) -> set[int]:
    """Return those of these rows that are almost zero, or almost equal to some other row.

    Weight decay shrinks the input embedding of a token that never occurs. In the LM head, all such tokens get the same
    gradient, and so end up in one place. No hidden state can then make one of them more likely than the others.
    """
    if not ids:
        return set()
    sample = weight[:: math.ceil(len(weight) / _CHUNK_ROWS)].float()
    typical = (sample - sample.mean(dim=0)).norm(dim=1).median()
    rows = weight[ids].float()
    nearest = rows.norm(dim=1)
    for start in range(0, len(weight), _CHUNK_ROWS):
        distances = torch.cdist(rows, weight[start : start + _CHUNK_ROWS].float())
        is_itself = torch.tensor(ids)[:, None] == torch.arange(start, start + distances.shape[1])
        nearest = nearest.minimum(distances.masked_fill(is_itself, math.inf).amin(dim=1))
    return {each for each, distance in zip(ids, nearest, strict=True) if distance < _MAX_UNTRAINED_DISTANCE * typical}


def _tokens_in(data: Dataset, wanted: set[int]) -> dict[str, set[int]]:
    """Return the wanted tokens that are inputs, by `embed_tokens`, and that are labels, by `lm_head`."""
    examples = (data[index] for index in range(0, len(data), math.ceil(len(data) / _MAX_EXAMPLES_READ)))
    inputs: set[int] = set()
    labels: set[int] = set()
    for sequence in (sequence for example in examples for sequence in example.sequences):
        inputs |= wanted.intersection(np.unique(sequence.ids[:-1]).tolist())
        labels |= wanted.intersection(np.unique(sequence.ids[sequence.loss_mask]).tolist())
    return {EMBED_TOKENS: inputs, LM_HEAD: labels}


def find_untrained_tokens(config: Config, source: ModelSource, data: Dataset) -> list[int]:
    """Return the tokenizer's added tokens that the run uses, that the model never learned, and that nothing trains."""
    recipe = config.recipes
    network = source.meta_model(torch.float32)
    tied = is_tied(network)
    template = load_template(TokenizerFiles.of(config))
    candidates = set(template.tokenizer.backend.get_added_tokens_decoder()) - set(requested_token_ids(recipe, source))
    used = _tokens_in(data, candidates)
    used[EMBED_TOKENS] -= {getattr(network.get_input_embeddings(), "padding_idx", None)}  # It is zero by design.
    if len(image_table(data)):  # The pictures' features replace its embedding.
        used[EMBED_TOKENS] -= {template.images.processor.image_token_id}
    if recipe.technique.data_kind == "prompts" and template.ending.stop_token:  # It has no labels before it samples.
        used[LM_HEAD] |= candidates.intersection(template.stop_token_ids[:1])
    names = {usual: f"{name}.weight" for usual, (name, _) in vocabulary_layers(network).items()}
    found: set[int] = set()
    for usual in layers_with_trainable_tokens(recipe.tuning, tied=tied):
        # A tied weight may be stored under either name. bfloat16 is precise enough, and takes half the memory.
        tensors = source.read(list(names.values()) if tied else [names[usual]], torch.bfloat16) if used[usual] else {}
        if tensors:
            found |= untrained_rows(next(iter(tensors.values())), sorted(used[usual]))
    return sorted(found)


def choose_trainable_tokens(config: Config, data: Dataset) -> list[int]:
    """Return the ids of the tokens whose rows a new run trains beside its adapters, and report untrained ones."""
    recipe = config.recipes
    source = ModelSource(config)
    requested = requested_token_ids(recipe, source)
    untrained = find_untrained_tokens(config, source, data)
    if not untrained:
        return requested
    tokenizer = TokenizerFiles.of(config).load()
    names = ", ".join(tokenizer.decode([each]) for each in untrained[:_MAX_TOKENS_NAMED])
    if len(untrained) > _MAX_TOKENS_NAMED:
        names += f" and {len(untrained) - _MAX_TOKENS_NAMED} more"
    finding = f"{source.name} has untrained embeddings for {names}"
    if not recipe.tuning.train_untrained_tokens:
        logger.warning("%s. They stay frozen (train_untrained_tokens=false), so it may not learn to stop.", finding)
        return requested
    logger.warning(
        "%s. LoRA alone cannot learn such tokens, so their rows are trained too, and saved in the adapter as PEFT's "
        "trainable tokens. recipes.tuning.train_untrained_tokens=false turns that off.",
        finding,
    )
    return sorted({*requested, *untrained})
