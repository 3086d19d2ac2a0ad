"""Distillation and the guard on data with pictures, against plain transformers."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from launcher.api import Refusal, load, plan
from launcher.data.prepare import prepare
from tests.distillation.test_loss import plain_divergence
from tests.inputs.support import edit_json
from tests.support.helpers import write_jsonl
from tests.training.harness import train
from tests.training.marks import full
from tests.training.vision_models import load_plain_vision, mixed_chats, plain_inputs, save_vision_model

pytestmark = pytest.mark.slow


def job_with_pictures(tiny_job, folder, name):
    data = write_jsonl(folder / "chats.jsonl", mixed_chats(folder))
    keys = [f"data.train={data}", f"data.val={data}", "training.global_batch_size=16", "training.val_at_start=true"]
    keys.append(f"model.name_or_path={save_vision_model(name, folder / 'student')}")
    return [*tiny_job, *(f"recipes.{each}" for each in keys)]


def other_model(name, folder):
    """The student's architecture, with other weights in the text model and in the tower."""
    weights = load_file(save_vision_model(name, folder) / "model.safetensors")
    torch.manual_seed(1)
    changed = {key: each + 0.05 * torch.randn(each.shape) if each.ndim > 1 else each for key, each in weights.items()}
    save_file(changed, folder / "model.safetensors", {"format": "pt"})
    return folder


def plain_kl(model, reference, folder, examples):
    def label_logits(network):
        found = []
        for index in range(len(examples)):
            (sequence,) = examples[index].sequences
            logits = network(**plain_inputs(network, folder, sequence), use_cache=False).logits[0, :-1]
            found.append(logits[torch.tensor(sequence.loss_mask[1:].tolist())])
        return torch.cat(found)

    with torch.no_grad():
        return plain_divergence(label_logits(model), label_logits(reference)).item()


@pytest.mark.parametrize(
    ("name", "processes"), [("idefics3", 1), full("qwen3_5", 2), full("gemma4", 2), full("mllama", 2)]
)
def test_the_teacher_sees_the_pictures_with_its_own_tower(tiny_job, tmp_path, name, processes):
    teacher = other_model(name, tmp_path / "teacher")
    job = [*job_with_pictures(tiny_job, tmp_path, name), "technique=distill", f"recipes.technique.teacher={teacher}"]
    run = train(tmp_path / "run", [*job, "recipes.trainer.strategy=fsdp"], processes).succeeded()
    student = load_plain_vision(tmp_path / "student")
    expected = plain_kl(student, load_plain_vision(teacher), teacher, prepare(load(job)).train)
    assert expected > 0.01
    assert run.column("loss") == pytest.approx([expected], abs=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_the_guard_holds_to_the_starting_tower(tiny_job, tmp_path, tuning):
    settings = [f"tuning={tuning}", "recipes.tuning.train_vision=all", "recipes.technique.kl_weight=1"]
    job = [*job_with_pictures(tiny_job, tmp_path, "idefics3"), *settings, "recipes.trainer.strategy=fsdp"]
    run = train(tmp_path / "run", job, 2).succeeded()
    base = tmp_path / "student"
    trained = load_plain_vision(run.outputs.model_dir, base if tuning == "lora" else None)
    expected = plain_kl(trained, load_plain_vision(base), base, prepare(load(job)).train)
    assert expected > 0.01
    assert run.column("val_kl") == pytest.approx([expected], abs=1e-4)


def test_a_teacher_with_another_image_processor_is_refused(tiny_job, tmp_path):
    teacher = save_vision_model("idefics3", tmp_path / "teacher")
    edit_json(teacher / "processor_config.json", image_seq_len=1)
    job = [*job_with_pictures(tiny_job, tmp_path, "idefics3"), "technique=distill"]
    with pytest.raises(Refusal, match="has another image processor than the student"):
        plan(load([*job, f"recipes.technique.teacher={teacher}"]))
