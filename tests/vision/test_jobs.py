"""Pictures with each technique, tuning, strategy and kind of recovery."""

import json
import shutil
import signal
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import kl_div, logsigmoid

from launcher.data.preflight import check_before_launch
from launcher.data.prepare import prepare
from launcher.recipe.compose import load
from launcher.support.errors import Refusal
from launcher.training.objectives.grpo import GrpoLoss
from tests.recovery.faults import PlannedFault, inject_faults
from tests.recovery.harness import CheckpointlessJob, weights_of
from tests.support.helpers import write_jsonl
from tests.training import faults
from tests.training.harness import start, train
from tests.training.marks import full
from tests.training.plain import gradients
from tests.training.vision_models import (
    MODELS,
    load_plain_vision,
    mixed_chats,
    plain_image_loss,
    plain_inputs,
    plain_log_probs,
)
from tests.vision.support import FSDP, cases, runner_and_data

pytestmark = pytest.mark.slow
PROJECTOR, TOWER = (f"recipes.tuning.train_vision={each}" for each in ("projector", "all"))
HSDP = ["recipes.trainer.strategy=hsdp", "recipes.trainer.shard_size=2"]
ONE_BY_ONE = "recipes.training.micro_batch_tokens=1"
LONG_CONTEXT = [
    f"recipes.training.{key}=true" for key in ("activation_checkpointing", "tiled_mlp", "activation_offload")
]
CP = "recipes.trainer.context_parallel=2"


def assert_same_weights(run, reference):
    run.assert_same_as(reference)
    torch.testing.assert_close(weights_of(run), weights_of(reference), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "settings", "parallelism", "processes"),
    [
        ("gemma4", ["tuning=lora", PROJECTOR], [CP, FSDP], 2),
        full("idefics3", ["tuning=full", TOWER], [CP], 2),
        full("mllama", ["tuning=lora", PROJECTOR], [CP, FSDP, *LONG_CONTEXT], 2),
        full("gemma4_per_layer", ["tuning=lora"], [CP, *LONG_CONTEXT], 2),
        full("idefics3", ["tuning=qlora", PROJECTOR], [*HSDP, ONE_BY_ONE], 4),
        full("qwen3_5", ["tuning=qlora"], [FSDP], 2),
        full("mllama", ["tuning=qlora", TOWER], [FSDP, ONE_BY_ONE], 2),
        full("gemma4", ["tuning=dora", TOWER], ["recipes.trainer.strategy=ddp", ONE_BY_ONE], 3),
        full("qwen3_5", ["tuning=full", PROJECTOR], [FSDP, "recipes.training.cpu_offload=true"], 2),
    ],
)
def test_any_parallelism_gives_the_same_run(job_for, tmp_path, name, settings, parallelism, processes):
    job = job_for(name, *settings)
    alone = train(tmp_path / "alone", job).succeeded()
    assert alone.column("loss")[1] < alone.column("loss")[0] - 0.01
    train(tmp_path / "parallel", [*job, *parallelism], processes).assert_same_as(alone)


@pytest.mark.parametrize("name", cases("idefics3", "mllama", default=[]))
def test_a_rank_runs_out_of_memory_and_the_run_resumes_on_another_parallelism(job_for, tmp_path, name):
    job = job_for(name, "tuning=lora", TOWER, "recipes.training.max_steps=3")
    alone = train(tmp_path / "alone", job).succeeded()
    fault = partial(faults.run_out_of_memory, 1, 2, 100, True, True)
    short_of_memory = train(tmp_path / "short", [*job, FSDP], 2, fault)
    assert_same_weights(short_of_memory, alone)
    assert "Out of memory" in short_of_memory.log
    train(tmp_path / "run", [*job, FSDP], 2, partial(faults.send_signal, 0, 1, signal.SIGTERM))
    resumed = train(tmp_path / "run", job)
    assert_same_weights(resumed, alone)
    assert resumed.column("world_size") == [2, 1, 1]


@pytest.mark.full
def test_a_replacement_worker_and_diloco_get_the_trained_projector(job_for, tmp_path):
    job = job_for("qwen3_5", "tuning=lora", PROJECTOR, "recipes.training.max_steps=4")
    alone = train(tmp_path / "alone", job).succeeded()
    assert any("merger" in key for key in weights_of(alone))
    fault = partial(inject_faults, tmp_path, [PlannedFault(1, "update", 2)])
    recovering = CheckpointlessJob(tmp_path / "run", [*job, "recipes.trainer.strategy=ddp"], 2, fault=fault)
    assert_same_weights(recovering.finish(), alone)
    assert recovering.replaced == {1: 1}
    diloco = {"replicas": 2, "inner_steps": 2, "store": (tmp_path / "store").as_uri()}
    job += ["recipes.trainer.strategy=diloco", *(f"recipes.diloco.{key}={value}" for key, value in diloco.items())]
    replicas = [start(tmp_path / f"replica-{each}", [*job, f"recipes.diloco.replica={each}"]) for each in range(2)]
    first, second = (weights_of(each.finish().succeeded()) for each in replicas)
    assert first.keys() == weights_of(alone).keys()
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.mark.parametrize("name", cases(*MODELS, default=["idefics3"]))
def test_dpo_has_the_starting_projector_in_its_reference(job_for, folder_of, tmp_path, name):
    pairs = [
        {
            "prompt": record["messages"][:-1],
            "chosen": record["messages"][-1:],
            "rejected": [{"role": "assistant", "content": "No idea"}],
            "images": record["images"],
        }
        for record in mixed_chats(tmp_path)
    ]
    data = f"recipes.data.train={write_jsonl(tmp_path / 'pairs.jsonl', pairs)}"
    job = job_for(name, "technique=dpo", "tuning=lora", PROJECTOR, data, "recipes.technique.beta=0.5")
    first = train(tmp_path / "one", [*job, "recipes.training.max_steps=1"]).succeeded()
    second = train(tmp_path / "two", job).succeeded()
    base = folder_of(name)
    policy, reference = load_plain_vision(first.outputs.model_dir, base), load_plain_vision(base)

    def reward(sequence):
        return 0.5 * (plain_log_probs(policy, base, sequence) - plain_log_probs(reference, base, sequence)).sum()

    examples = prepare(load(job)).train
    margins = [reward(each.sequences[0]) - reward(each.sequences[1]) for each in map(examples.__getitem__, range(8))]
    assert second.column("loss") == pytest.approx(
        [np.log(2), -logsigmoid(torch.stack(margins)).mean().item()], abs=1e-4
    )
    assert second.column("margin")[1] > 0.1


@pytest.mark.parametrize("name", cases(*MODELS, default=["qwen3_5"]))
def test_rl_trains_on_a_group_that_shares_its_picture(job_for, folder_of, name):
    """With the weights that sampled, the gradient is that of the log-probabilities times their advantages."""
    runner, data = runner_and_data(job_for(name, "tuning=full", PROJECTOR))
    settings = load(job_for(name, "technique=rlvr", "recipes.technique.rewards=exact_match")).recipes.technique
    indices, advantages = [0, 1, 2, 3], [1.0, -1.0, 0.5, -0.5]
    objective = GrpoLoss(settings, advantages, reference={})
    runner.forward_backward(data, indices, objective)
    plain = load_plain_vision(folder_of(name))
    sums = [plain_log_probs(plain, folder_of(name), data[index].sequences[0]).sum() for index in indices]
    (-torch.stack(sums) @ torch.tensor(advantages) / objective.denominator(data, indices)).backward()
    ours = gradients(runner.model.network)
    torch.testing.assert_close(ours, {key: gradients(plain)[key] for key in ours}, atol=1e-5, rtol=1e-3)


def plain_kl(target, student, folder, examples):
    rows = []
    for sequence in (examples[index].sequences[0] for index in range(len(examples))):
        inputs, labels = plain_inputs(target, folder, sequence), torch.tensor(sequence.loss_mask[1:].tolist())
        theirs, ours = (model(**inputs).logits[0, :-1][labels].log_softmax(dim=-1) for model in (target, student))
        rows.append(kl_div(ours, theirs, log_target=True, reduction="none").sum(dim=-1))
    return torch.cat(rows).mean().item()


@pytest.mark.parametrize(("name", "tuning"), [full("gemma4", "lora"), full("qwen3_5", "full"), full("mllama", "lora")])
def test_the_guard_and_a_teacher_see_the_pictures(job_for, folder_of, data_file, tmp_path, name, tuning):
    base = folder_of(name)
    job = job_for(name, f"tuning={tuning}", PROJECTOR, FSDP, f"recipes.data.val={data_file}")
    merge = ["recipes.exp_manager.merge=true"] if tuning == "lora" else []
    guarded = train(tmp_path / "guarded", [*job, *merge, "recipes.technique.kl_weight=1"], 2).succeeded()
    teacher = guarded.outputs.merged_dir if merge else guarded.outputs.model_dir
    started, tuned, examples = load_plain_vision(base), load_plain_vision(teacher), prepare(load(job)).val
    assert guarded.column("val_kl")[-1] == pytest.approx(plain_kl(started, tuned, base, examples), abs=1e-4)
    distilled = train(tmp_path / "student", [*job, "technique=distill", f"recipes.technique.teacher={teacher}"], 2)
    assert distilled.succeeded().column("loss")[0] == pytest.approx(plain_kl(tuned, started, base, examples), abs=1e-4)


def test_a_teacher_with_another_image_processor_is_refused(job_for, folder_of, tmp_path):
    teacher = shutil.copytree(folder_of("idefics3"), tmp_path / "teacher")
    job = job_for("idefics3", "technique=distill", f"recipes.technique.teacher={teacher}")
    (teacher / "processor_config.json").write_text(json.dumps({"image_seq_len": 16}))
    with pytest.raises(Refusal, match="has another image processor than the student"):
        check_before_launch(load(job))


def test_train_vision_without_pictures_is_refused(job_for, chats_file):
    with pytest.raises(Refusal, match="train_vision needs training data with pictures"):
        check_before_launch(load(job_for("idefics3", PROJECTOR, f"recipes.data.train={chats_file}")))
    assert load(job_for("idefics3", "recipes.tuning.train_vision=true")).recipes.tuning.train_vision == "all"


@pytest.mark.parametrize("name", cases("qwen3_5", "mllama", "gemma4", default=[]))
def test_an_adapter_goes_from_text_to_pictures_and_back(job_for, folder_of, chats_file, tmp_path, name):
    base, job = folder_of(name), job_for(name, "tuning=lora", "recipes.exp_manager.merge=true")
    text = [f"recipes.data.train={chats_file}", "recipes.data.limit=4"]

    def continued(run, folder, *more):
        overrides = [*job, PROJECTOR, f"recipes.model.adapter={run.outputs.model_dir}", *more]
        result = train(tmp_path / folder, overrides).succeeded()
        expected = plain_image_loss(load_plain_vision(run.outputs.merged_dir), base, prepare(load(overrides)).train)
        assert result.column("loss")[0] == pytest.approx(expected.item(), abs=1e-4)
        return result

    on_pictures = continued(train(tmp_path / "text", [*job, *text]).succeeded(), "pictures")
    continued(on_pictures, "more-pictures")
    on_text = continued(on_pictures, "text-again", *text)
    before, after = (load_file(run.outputs.model_dir / "adapter_model.safetensors") for run in (on_pictures, on_text))
    assert all(torch.equal(weight, after[key]) for key, weight in before.items() if "lora" not in key)
    with pytest.raises(Refusal, match="train_vision=projector"):
        load([*job, f"recipes.model.adapter={on_pictures.outputs.model_dir}"])


@pytest.mark.parametrize("name", cases("idefics3", "qwen3_5", default=["qwen3_5"]))
def test_a_sequences_embeddings_and_positions_give_its_logits(job_for, folder_of, name):
    runner, data = runner_and_data(job_for(name))
    sequence = data[4].sequences[0]
    plain = load_plain_vision(folder_of(name))
    with torch.no_grad():
        embeddings, positions = runner.model.image_encoder.embed(sequence)
        logits = plain(inputs_embeds=embeddings[None], position_ids=torch.from_numpy(positions[..., None, :])).logits
        torch.testing.assert_close(logits, plain(**plain_inputs(plain, folder_of(name), sequence)).logits)
