"""Training on pictures, against plain transformers and PEFT."""

import shutil
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from launcher.data.examples import IMAGE_TABLE, Example, ImageSpan, TokenSequence
from launcher.data.images import families as data_families
from launcher.data.prepare import prepare
from launcher.planning.model.vision import VISION_BUILDERS
from launcher.recipe.compose import load
from launcher.recipe.schema.optimizations import Optimization
from launcher.training.batching.micro_batch import MicroBatch
from launcher.training.batching.packing import pack_with_shared_prefixes
from launcher.training.model.vision import feature_cache, registry
from launcher.training.model.vision.gemma4 import Gemma4
from launcher.training.model.vision.qwen3_5 import Qwen3_5
from launcher.training.objectives.base import ListDataset
from launcher.training.schedule import Schedule
from launcher.training.self_check.check import SelfCheck
from tests.training.harness import train
from tests.training.plain import gradients, plain_loss, runner_for
from tests.training.vision_models import (
    MODELS,
    load_plain_vision,
    plain_image_loss,
    save_first_gradients,
)
from tests.vision.support import FSDP, PLAN, cases, grid, runner_and_data

pytestmark = pytest.mark.slow


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HYPERLAUNCH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "image_features"


def loss_of(runner, examples):
    return runner.forward(examples, range(len(examples)))


def assert_plain_gradients(actual, plain, train_vision):
    """Compare those of every weight that should train. One that plain transformers never reaches has zeros."""
    frozen = {"none": ("vis", "connector", "projector"), "projector": ("vision_model", "vision_tower", "visual")}
    expected = {
        name: torch.zeros_like(weight) if weight.grad is None else weight.grad
        for name, weight in plain.named_parameters()
        if not any(part in name for part in frozen.get(train_vision, ()))
        or ("merger" in name and train_vision != "none")
    }
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-3)


def test_the_data_the_planner_and_training_know_the_same_families():
    tested = {model_type for model_type, _, _ in MODELS.values()}
    assert set(registry.FAMILIES) == set(data_families.FAMILIES) == set(VISION_BUILDERS) == tested


@pytest.mark.parametrize(
    ("name", "train_vision"),
    grid(
        ["none"],
        ["projector"],
        ["all"],
        default=list(zip(MODELS, ["all", "none", "none", "all", "projector"], strict=False)),
    ),
)
def test_loss_and_gradients_are_those_of_plain_transformers(job_for, folder_of, name, train_vision):
    job = job_for(name, "tuning=full", f"recipes.tuning.train_vision={train_vision}")
    runner, examples = runner_and_data(job, activation_checkpointing=train_vision != "projector")
    plain = load_plain_vision(folder_of(name))
    expected = plain_image_loss(plain, folder_of(name), examples)
    expected.backward()
    assert runner.forward_backward(examples, range(len(examples))) == pytest.approx(expected.item(), abs=1e-5)
    assert_plain_gradients(gradients(runner.model.network), plain, train_vision)
    with runner.model.using(()):
        assert loss_of(runner, examples) == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "train_vision"),
    grid(
        ["none"],
        ["projector"],
        ["all"],
        default=[("qwen3_5", "all"), ("mllama", "none"), ("gemma4", "projector"), ("idefics3", "none")],
    ),
)
def test_gradients_under_fsdp_with_ranks_that_have_no_picture(job_for, folder_of, tmp_path, name, train_vision):
    job = job_for(name, "tuning=full", f"recipes.tuning.train_vision={train_vision}", "recipes.training.max_steps=1")
    # With one example in each micro-batch, some ranks have only text, or nothing, while others have a picture.
    sharded = [*job, FSDP, "recipes.training.micro_batch_tokens=1"]
    run = train(tmp_path / "run", sharded, 2, partial(save_first_gradients, tmp_path / "gradients")).succeeded()
    plain = load_plain_vision(folder_of(name))
    expected = plain_image_loss(plain, folder_of(name), prepare(load(job)).train)
    expected.backward()
    assert run.column("loss") == pytest.approx([expected.item()], abs=1e-5)
    assert_plain_gradients(torch.load(tmp_path / "gradients"), plain, train_vision)


@pytest.mark.parametrize("name", cases(*MODELS, default=["idefics3", "qwen3_5", "gemma4", "mllama"]))
def test_a_prefix_is_shared_only_by_the_same_picture(job_for, folder_of, name):
    runner, data = runner_and_data(job_for(name, "tuning=lora"))
    first, second, other = (data[index] for index in (0, 1, 2))
    text = first.sequences[0]
    swapped = replace(first, sequences=(replace(text, images=other.sequences[0].images),))
    assert swapped.sequences[0].images[0][1:] == text.images[0][1:], "only the pictures' content differs"

    def tokens(*examples):
        return len(MicroBatch(examples, torch.device("cpu"), share=True, keys=runner.model.prefix_keys).ids)

    assert tokens(first, second) <= tokens(first) + tokens(second) - text.images[0].stop
    assert tokens(first, swapped) >= 2 * tokens(first) - text.images[0].start - 1
    plain = partial(plain_image_loss, load_plain_vision(folder_of(name)), folder_of(name))
    assert abs(plain([first]) - plain([swapped])) > 1e-3
    both = ListDataset([first, swapped])
    assert loss_of(runner, both) == pytest.approx(plain(both).item(), abs=1e-5)


def question(picture, number, picture_tokens=200):
    ids = np.concatenate([np.ones(10), np.full(picture_tokens, 7), np.full(20, 10 + number)]).astype(np.int32)
    span = ImageSpan(f"{picture + 1:02x}" * 32, 10, 10 + picture_tokens)
    return Example((TokenSequence(ids, np.arange(len(ids)) > len(ids) - 5, (span,)),), "here")


@pytest.mark.parametrize(("ranks", "max_tokens"), [(1, 300), (1, 700), (1, 4096), (2, 600), (3, 4096), (6, 4096)])
def test_questions_about_one_picture_land_in_one_micro_batch(ranks, max_tokens):
    examples = [question(index % 6, index) for index in range(24)]
    batches = [batch for by_rank in pack_with_shared_prefixes(examples, ranks, max_tokens) for batch in by_rank]
    assert sum(len({index % 6 for index in batch}) for batch in batches) == 6


def test_shuffling_keeps_a_pictures_questions_together(tiny_job):
    images = np.array([(index, f"{index % 20:064x}", 9) for index in range(160)], IMAGE_TABLE)

    def epoch(number, *more):
        schedule = Schedule(load([*tiny_job, "recipes.training.global_batch_size=16", *more]).recipes, 176, images)
        return [schedule.examples(11 * number + step) for step in range(1, 12)]

    def pictures_per_step(steps):
        return np.mean([len({index % 20 for index in step if index < 160}) for step in steps])

    assert sorted(index for step in epoch(1) for index in step) == list(range(176))
    assert epoch(0) != epoch(1)
    assert 3 < pictures_per_step(epoch(0)) < 5
    assert pictures_per_step(epoch(0, "recipes.training.image_group_size=1")) > 9


def count_encodings(runner):
    calls = Counter()
    runner.model.image_encoder.family.tower.register_forward_hook(lambda *_: calls.update(["tower"]))
    return calls


@pytest.mark.parametrize("train_vision", ["none", "projector"])
def test_each_picture_is_encoded_once_and_a_damaged_file_again(job_for, own_cache, caplog, train_vision):
    job = job_for("qwen3_5", "tuning=lora", f"recipes.tuning.train_vision={train_vision}")
    runner, examples = runner_and_data(job, micro_batch_tokens=1)
    calls = count_encodings(runner)
    expected = loss_of(runner, examples)
    assert calls["tower"] == 4
    later_run, _ = runner_and_data(job, micro_batch_tokens=1)
    calls = count_encodings(later_run)
    assert (loss_of(later_run, examples), calls["tower"]) == (expected, 0)
    damaged, *others = own_cache.glob("*/*/*")
    shutil.copyfile(others[0], damaged)  # Intact, but another picture's.
    assert (loss_of(later_run, examples), calls["tower"]) == (expected, 1)
    assert "are damaged" in caplog.text


def test_other_weights_settings_or_dtypes_have_other_features(job_for, folder_of, own_cache, tmp_path):
    def folder(*more, **plan):
        return runner_and_data(job_for("idefics3", *more), **plan)[0].model.image_encoder.cache.folder

    def changed(key):
        model = shutil.copytree(folder_of("idefics3"), tmp_path / key)
        weights = load_file(model / "model.safetensors")
        next(weight for name, weight in weights.items() if key in name).view(-1)[-1] += 1
        save_file(weights, model / "model.safetensors")
        return f"recipes.model.name_or_path={model}"

    first = folder("tuning=lora")
    assert folder("tuning=full", changed("text_model")) == first
    others = [
        folder(changed("vision_model")),
        folder(changed("connector")),
        folder("recipes.data.image_max_tokens=4"),
        folder("recipes.tuning.train_vision=projector"),
        folder(dtype="bfloat16"),
    ]
    assert len({first, *others}) == 6


def test_training_goes_on_when_the_disk_is_nearly_full(job_for, own_cache, monkeypatch, caplog):
    usage = shutil.disk_usage("/")._replace(total=1000, free=10)
    monkeypatch.setattr(feature_cache.shutil, "disk_usage", lambda _: usage)
    runner, examples = runner_and_data(job_for("idefics3"))
    assert np.isfinite(loss_of(runner, examples))
    assert caplog.text.count("the disk is nearly full") == 1
    assert not list(own_cache.glob("*/*/*"))


@pytest.mark.parametrize("name", cases(*MODELS, default=["idefics3", "mllama"]))
def test_a_text_only_job_does_not_load_the_tower(job_for, folder_of, chats_file, name):
    config = load(job_for(name, f"recipes.data.train={chats_file}", "recipes.data.limit=3"))
    runner, examples = runner_for(config, PLAN), prepare(config).train
    assert runner.model.image_encoder is None
    assert all(weight.is_meta or not weight.numel() for key, weight in runner.model.named_parameters() if "vis" in key)
    expected = plain_loss(load_plain_vision(folder_of(name)), examples).item()
    assert loss_of(runner, examples) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", cases(*MODELS, default=["mllama"]))
def test_the_self_check_passes(job_for, name):
    runner, examples = runner_and_data(job_for(name, "tuning=lora", "recipes.tuning.train_vision=projector"))
    assert SelfCheck(runner, examples).run().passed


def text_positions(self, length, images):
    return np.tile(np.arange(length), (3, 1))


def scaled(read):
    return lambda *arguments: (found := read(*arguments)) and found._replace(values=found.values * 1.1)


@pytest.mark.parametrize(
    ("name", "owner", "attribute", "fault", "blamed"),
    [
        ("qwen3_5", Qwen3_5, "positions", text_positions, Optimization.PACKING),
        pytest.param(
            *("gemma4", Gemma4, "packed_attention", lambda _, attend, batch: attend, Optimization.PACKING),
            marks=pytest.mark.full,
        ),
        ("idefics3", feature_cache.FeatureCache, "read", scaled(feature_cache.FeatureCache.read), "image_cache"),
    ],
)
def test_the_self_check_finds_a_fault_with_pictures(job_for, monkeypatch, name, owner, attribute, fault, blamed):
    runner, examples = runner_and_data(job_for(name, "tuning=lora"))
    assert SelfCheck(runner, examples).run().passed  # This also fills the cache.
    monkeypatch.setattr(owner, attribute, fault)
    assert SelfCheck(runner, examples).run().disabled == (blamed,)


@pytest.mark.parametrize(
    ("name", "tuning", "train_vision"),
    grid(
        ["lora", "none"],
        ["lora", "projector"],
        ["lora", "all"],
        ["full", "projector"],
        default=[("qwen3_5", "lora", "projector")],
    ),
)
def test_trains_alone_and_under_fsdp_and_loads_back(
    job_for, folder_of, data_file, tmp_path, name, tuning, train_vision
):
    merge = ["recipes.exp_manager.merge=true"] if tuning == "lora" else []
    job = job_for(name, f"tuning={tuning}", f"recipes.tuning.train_vision={train_vision}", *merge)
    job += [f"recipes.data.val={data_file}", "recipes.training.val_at_start=false"]
    alone = train(tmp_path / "alone", job).succeeded()
    sharded = train(tmp_path / "sharded", [*job, FSDP, "recipes.training.micro_batch_tokens=1"], processes=2)
    sharded.assert_same_as(alone)
    assert alone.column("loss")[1] < alone.column("loss")[0] - 0.01
    outputs, base = sharded.outputs, folder_of(name)
    full_model = outputs.model_dir if tuning == "full" else outputs.merged_dir
    results = [load_plain_vision(full_model), *([load_plain_vision(outputs.model_dir, base)] if merge else [])]
    for model in results:
        loss = plain_image_loss(model, base, prepare(load(job)).val).item()
        assert loss == pytest.approx(sharded.column("val_loss")[-1], abs=1e-4)
    before, after = (load_file(folder / "model.safetensors") for folder in (base, full_model))
    assert before.keys() == after.keys()
    changed = [key for key in before if not torch.equal(before[key], after[key])]
    projector = {
        key for key in changed if any(part in key for part in ("connector", "merger", "embed_vis", "projector"))
    }
    assert bool(projector) == (train_vision != "none")
    assert any("vis" in key for key in set(changed) - projector) == (train_vision == "all")
