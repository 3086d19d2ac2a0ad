import itertools
from functools import cache

import pytest

from launcher.data.prepare import examine
from launcher.data.tokenization.tokenizer import TokenizerFiles
from launcher.recipe.compose import load
from launcher.recipe.saved import with_overrides
from launcher.recipe.schema.techniques.registry import config_class
from launcher.support.errors import Refusal
from tests.data.support import family_tokenizer
from tests.support import tiny
from tests.support.helpers import write_jsonl
from tests.support.images import save_without_weights


@pytest.fixture(scope="session")
def saved_tokenizer(tmp_path_factory):
    import torch  # noqa: F401  With torch loaded, a new tokenizer is read in this process, which is quicker.

    def save(tokenizer):
        folder = tmp_path_factory.mktemp("tokenizer")
        tokenizer.save_pretrained(folder)
        return str(folder)

    return save


@pytest.fixture(scope="session")
def byte_model(saved_tokenizer):
    return saved_tokenizer(tiny.byte_tokenizer())


@pytest.fixture(scope="session")
def family_model(saved_tokenizer):
    return cache(lambda name: saved_tokenizer(family_tokenizer(name)))


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory, saved_tokenizer):
    return cache(lambda family: str(save_without_weights(tmp_path_factory.mktemp(family), family)))


@pytest.fixture(scope="session")
def base_config(byte_model):
    return load([f"recipes.model.name_or_path={byte_model}"])


@pytest.fixture
def configure(base_config, tmp_path):
    """A config for some data: paths, or records to write as JSONL. Other keywords are keys of `recipes.data`."""
    numbers = itertools.count()

    def source(given):
        if isinstance(given, list) and isinstance(given[0], dict):
            return str(write_jsonl(tmp_path / f"records{next(numbers)}.jsonl", given))
        return list(map(str, given)) if isinstance(given, list) else given and str(given)

    def configure(train, val=None, *, model=None, template=None, technique="sft", more=None, **data):
        values = {f"recipes.data.{key}": value for key, value in data.items()}
        values |= {"recipes.data.train": source(train), "recipes.data.val": source(val)}
        values |= {"recipes.model.chat_template": template, **({"recipes.model.name_or_path": model} if model else {})}
        config = with_overrides(base_config, values | (more or {}))
        named = config_class(technique).model_construct(name=technique)  # Its required keys do not matter to the data.
        return config.model_copy(update={"recipes": config.recipes.model_copy(update={"technique": named})})

    return configure


@pytest.fixture
def report(configure):
    """What `data --json` would print, and the text of every example under `texts`."""

    def report(*arguments, **options):
        config = configure(*arguments, **options)
        examined, tokenizer = examine(config), TokenizerFiles.of(config).load()
        sequences = [tokens for example in examined.train.examples for tokens in example.sequences]
        return examined.to_json(tokenizer) | {
            "texts": [tokenizer.decode(tokens.ids.tolist()) for tokens in sequences],
            "trained": [tokenizer.decode(tokens.ids[tokens.loss_mask].tolist()) for tokens in sequences],
            "said": "\n".join(examined.warnings),
        }

    return report


@pytest.fixture
def refusal(configure):
    def refusal(*arguments, **options):
        with pytest.raises(Refusal) as raised:
            examine(configure(*arguments, **options))
        return str(raised.value)

    return refusal
