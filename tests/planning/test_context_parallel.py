"""Which degrees of context parallelism the launcher accepts."""

import pytest

from launcher.planning.context_parallel import HeadSplit, usable_degrees
from launcher.planning.model.lookup import catalog_shape, model_catalog
from launcher.recipe.compose import load

LLAMA = "meta-llama/Llama-3.1-8B-Instruct"
NODE = "instance_type=p5.48xlarge"


@pytest.mark.parametrize(
    ("heads", "kv_heads", "degree", "per_rank"),
    [(32, 8, 8, (4, 1)), (32, 8, 2, (16, 4)), (64, 8, 32, (2, 1)), (28, 4, 8, (4, 1)), (9, 3, 2, (6, 3))],
)
def test_each_rank_gets_whole_heads(heads, kv_heads, degree, per_rank):
    split = HeadSplit(heads, kv_heads, degree)
    assert (split.heads_per_rank, split.kv_heads_per_rank) == per_rank


def test_a_degree_divides_the_ranks_and_is_at_most_the_heads():
    assert usable_degrees(load([]), catalog_shape(LLAMA), ranks=64) == [1, 2, 4, 8, 16, 32]


def refusal(cli, *overrides):
    result = cli("plan", NODE, *overrides)
    assert result.status == 2
    return " ".join((result.out + result.err).split())


@pytest.mark.parametrize(
    ("changes", "overrides", "message"),
    [
        ({}, ["recipes.trainer.context_parallel=3"], "8 process(es) that train. Choose one of 1, 2, 4, 8, or auto."),
        ({"num_attention_heads": 4, "num_key_value_heads": 4}, [], "4 attention heads with 4 KV heads"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, [], "RoPE frequencies depend on the length"),
        ({"model_type": "granite"}, [], "it needs packed attention"),
        ({}, ["recipes.training.disabled_optimizations=[packing]"], "disabled_optimizations has packing"),
    ],
)
def test_refusals(cli, model_folder, changes, overrides, message):
    assert message in refusal(cli, model_folder(LLAMA, **changes), "recipes.trainer.context_parallel=8", *overrides)


def test_a_recurrent_model_is_refused(cli):
    name = next(name for name in model_catalog() if catalog_shape(name).recurrent_kinds)
    message = refusal(cli, f"recipes.model.name_or_path={name}", "recipes.trainer.context_parallel=2")
    assert "this model has recurrent layers" in message
