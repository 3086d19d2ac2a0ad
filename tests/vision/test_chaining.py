"""Jobs that meet pictures indirectly: through an earlier run, their validation data, or data that no launch saw."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from launcher.api import Run
from launcher.data.examples import DataProfile
from launcher.data.model.adapter import write_base_record
from launcher.data.preflight import check_before_launch
from launcher.data.prepare import prepare
from launcher.planning.estimation.workload import job_profile
from launcher.planning.hardware import Instance
from launcher.planning.search import choose_plan
from launcher.recipe.compose import load
from launcher.support.files import read_json, write_json
from launcher.training.model.untrained_tokens import choose_trainable_tokens
from launcher.training.outputs.sample import ExportedModel
from tests.support.helpers import write_jsonl
from tests.training.harness import train, write_run_folder
from tests.training.vision_models import save_vision_model


@pytest.fixture
def first(job_for, folder_of, data_file, tmp_path):
    """A finished LoRA run, without its weights."""
    keys = ["recipes.data.image_max_tokens=8", f"recipes.data.image_folder={data_file.parent}"]
    job = job_for("qwen3_5", "tuning=lora", "recipes.tuning.rank=4", "recipes.tuning.alpha=8", *keys)
    folder = write_run_folder(tmp_path / "first", [*job, f"recipes.data.val={data_file}"]).path
    (folder / "model").mkdir()
    write_json(folder / "plan.json", {})
    write_json(folder / "model/adapter_config.json", {"r": 4, "lora_alpha": 8})
    return folder


def test_a_runs_adapter_brings_its_limit_on_image_tokens(first, job_for, data_file):
    job = [f"model={first}", f"recipes.data.train={data_file}"]
    assert load(job).recipes.data.image_max_tokens == 8
    assert load([*job, "recipes.data.image_max_tokens=16"]).recipes.data.image_max_tokens == 16
    assert load([*job, "recipes.data.image_max_tokens=null"]).recipes.data.image_max_tokens is None
    plain = write_run_folder(
        first.parent / "plain", job_for("qwen3_5", "tuning=lora", "recipes.tuning.rank=4", "recipes.tuning.alpha=8")
    ).path
    assert load([f"recipes={plain}", *job]).recipes.data.image_max_tokens == 8


@pytest.mark.parametrize("technique", ["sft", "evaluate"])
def test_an_exported_adapter_brings_it_too(first, folder_of, data_file, tmp_path, technique):
    adapter = (first / "model").rename(tmp_path / "adapter")
    write_base_record(folder_of("qwen3_5"), adapter, image_max_tokens=8)
    job = [f"model={folder_of('qwen3_5')}", f"recipes.model.adapter={adapter}", f"recipes.data.train={data_file}"]
    job += ["tuning=lora", "recipes.tuning.rank=4", "recipes.tuning.alpha=8", f"technique={technique}"]
    assert load(job).recipes.data.image_max_tokens == 8


def test_other_evaluation_data_does_not_get_the_runs_image_folder(first, data_file):
    """Its 0.png would silently be the training data's 0.png."""
    job = [f"model={first}", "technique=evaluate"]
    assert load(job).recipes.data.image_folder == str(data_file.parent)
    assert load([*job, f"recipes.evaluation.data={data_file}"]).recipes.data.image_folder is None


def test_the_placeholder_of_a_picture_is_no_untrained_token(job_for, tmp_path):
    folder = save_vision_model("qwen3_5", tmp_path)
    ids = [read_json(folder / "config.json")[key] for key in ("image_token_id", "vision_start_token_id")]
    weights = load_file(folder / "model.safetensors")
    (embeddings,) = (weight for name, weight in weights.items() if "embed_tokens" in name)
    embeddings[torch.tensor(ids)] = 0
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = load(job_for("qwen3_5", "tuning=lora", f"recipes.model.name_or_path={folder}"))
    assert choose_trainable_tokens(config, prepare(config).train) == ids[1:]


def test_the_plan_of_a_job_on_text_counts_the_tower_that_its_adapter_needs(first, folder_of, chats_file):
    job = [f"model={first}", f"recipes.data.train={chats_file}"]
    without = job_profile(load(job), None).shape
    write_base_record(folder_of("qwen3_5"), first / "model", with_images=True)
    assert job_profile(load(job), None).shape.loaded_parameters > without.loaded_parameters


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen3_5", "idefics3"])
def test_an_adapter_still_takes_pictures_after_more_training_on_text(job_for, data_file, chats_file, tmp_path, name):
    on_pictures = train(tmp_path / "one", job_for(name, "tuning=lora", "recipes.data.image_max_tokens=8")).succeeded()
    more = [f"recipes.model.adapter={on_pictures.outputs.model_dir}", f"recipes.data.train={chats_file}"]
    on_text = train(tmp_path / "two", job_for(name, "tuning=lora", *more)).succeeded()
    first, second = (read_json(run.outputs.model_dir / "preprocessor_config.json") for run in (on_pictures, on_text))
    assert second == first
    picture = data_file.parent / "pictures/0.png"
    assert isinstance(Run(on_text.folder).generate("Which color?", images=picture, max_new_tokens=2), str)


def test_the_plan_counts_the_tower_that_only_validation_needs(job_for, data_file, chats_file):
    def loaded(*data):
        config = load(job_for("mllama", "tuning=full", *data))
        return job_profile(config, check_before_launch(config)).shape.loaded_parameters

    on_text = f"recipes.data.train={chats_file}"
    assert loaded(on_text) < loaded(on_text, f"recipes.data.val={data_file}") == loaded()


def test_auto_gives_up_vllm_when_the_job_finds_pictures_that_the_launch_could_not_see(job_for):
    chosen = ["recipes.technique.vllm=auto", "recipes.technique.vllm_choice=colocate", "recipes.model.dtype=auto"]
    config = load(job_for("qwen3_5", "technique=rlvr", "recipes.technique.rewards=[exact_match]", *chosen))
    node = Instance("this node", 1, gpu="H100", gpu_memory_mib=80_000)
    assert choose_plan(config, node, 1, 1, None).vllm == "colocate"
    assert choose_plan(config, node, 1, 1, DataProfile.of(prepare(config).train)).vllm == "none"


def test_a_run_on_text_prompts_smolvlm_with_the_tag_as_it_was_trained(job_for, folder_of, tmp_path):
    turns = [{"role": "user", "content": "What is <image> in SVG?"}, {"role": "assistant", "content": "A tag"}]
    data = write_jsonl(tmp_path / "text.jsonl", [{"messages": turns}])
    config = load(job_for("idefics3", "tuning=full", f"recipes.data.train={data}"))
    (trained,) = prepare(config).train[0].sequences
    ids, _ = ExportedModel(config, folder_of("idefics3")).encode_chat(turns[:1], [], {})
    assert ids == trained.ids[: trained.loss_mask.argmax()].tolist()
