"""What the launcher does about a teacher and the guard's text: check, name, pin, ship and plan them."""

import json
import shutil
from pathlib import Path

import pytest

from launcher.api import Refusal, launch, load, plan
from launcher.backends.inputs import local_inputs
from launcher.data.prepare import prepare
from launcher.data.tokenization.tokenizer import TokenizerFiles
from launcher.recipe.teacher import teacher_config
from launcher.support.store import S3Store
from tests.inputs.conftest import project  # noqa: F401
from tests.inputs.support import LOCAL, change_weights, edit_json, refusal_of, stopped_run
from tests.inputs.test_revision import LATER, move_main
from tests.released.commands import COMMIT, LLAMA
from tests.released.support import EXPECTED, queue, run, run_queued
from tests.training.plain import load_plain

pytestmark = pytest.mark.slow
ON_AN_H100_NODE = ["instance_type=p5.48xlarge", "cluster=slurm", "recipes.training.max_steps=100"]


def taught_by(teacher, *settings):
    return [*LOCAL, "technique=distill", *(f"recipes.technique.{each}" for each in (f"teacher={teacher}", *settings))]


def test_another_tokenizer_is_refused_before_the_launch():
    tokenizer = json.loads(Path("other/tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    Path("other/tokenizer.json").write_text(json.dumps(tokenizer))
    for command in (queue, lambda overrides: plan(load(overrides))):
        with pytest.raises(Refusal, match=r"recipes\.technique\.teacher: .*other has another tokenizer .* 'a'"):
            command(taught_by("other"))


def test_a_teacher_with_more_tokens_needs_them_in_the_student():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("other")
    tokenizer.add_tokens(["<plan>"])
    tokenizer.save_pretrained("other")
    with pytest.raises(Refusal, match=r"One only has more tokens\. List those in recipes\.model\.special_tokens"):
        queue(taught_by("other"))
    assert queue([*taught_by("other"), 'recipes.model.special_tokens=["<plan>"]'])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([*LOCAL, "technique=distill"], "recipes.technique.teacher: required"),
        (taught_by("./missing"), "recipes.technique.teacher: ./missing does not exist"),
        (taught_by("data"), "recipes.technique.teacher: .*data has no config.json"),
        (taught_by("owner/unknown"), "recipes.technique.teacher: cannot get owner/unknown"),
        (taught_by("other", "on_policy=true", "cross_entropy_weight=1"), "remove cross_entropy_weight"),
        ([*LOCAL, "recipes.technique.kl_weight=1", "recipes.technique.kl_data=short.txt"], "kl_data is too short"),
    ],
)
def test_bad_settings_are_refused(overrides, message):
    Path("short.txt").write_text("Too short.")
    with pytest.raises(Refusal, match=message):
        queue(overrides)


def test_a_run_is_tied_to_its_teacher():
    stopped = stopped_run(taught_by("other"))
    assert queue(taught_by("base")) != [stopped.folder]
    (queued,) = queue(taught_by("other"))
    change_weights("other/model.safetensors")
    assert "the weights of recipes.technique.teacher" in refusal_of(run_queued([queued]))
    with pytest.raises(Refusal, match=r"the weights of recipes\.technique\.teacher"):
        queue(taught_by("other"))


def test_a_teacher_from_the_hub_keeps_its_commit():
    def revision(config):
        return teacher_config(config).recipes.model.revision

    (folder,) = queue(taught_by(LLAMA))
    move_main()
    for again in (taught_by(LLAMA), [f"recipes={folder.path}"]):
        assert queue(again) == [folder]
        assert revision(folder.config()) == COMMIT
    assert revision(load([f"recipes={folder.path}", "recipes.technique.teacher=owner/another"])) is None
    assert revision(queue([*taught_by(LLAMA), "fresh=true"])[0].config()) == LATER


@pytest.mark.integration
def test_a_run_with_adapters_teaches_what_it_learned():
    import torch

    first = run(LOCAL).succeeded()
    with pytest.raises(Refusal, match="holds only an adapter"):
        queue(taught_by(first.outputs.model_dir))
    second = run(taught_by(first.folder.path)).succeeded()
    ids = torch.arange(3, 40)[None]
    expected = load_plain(first.outputs.model_dir, base="base")(ids).logits
    torch.testing.assert_close(load_plain(second.folder.config().recipes.technique.teacher)(ids).logits, expected)
    assert second.column("loss")[0] > 1e-4


def test_a_teacher_on_s3_teaches_as_its_folder_does(bucket, monkeypatch, tmp_path):
    monkeypatch.setenv("HYPERLAUNCH_CACHE_DIR", str(tmp_path / "cache"))
    trained = run([*LOCAL, "tuning=full"]).succeeded().outputs.model_dir
    for path in trained.iterdir():
        S3Store(f"{bucket}/teacher").write(path.name, path.read_bytes())
    from_s3 = run(taught_by(f"{bucket}/teacher")).succeeded()
    assert from_s3.column("loss") == run(taught_by(trained)).column("loss")
    assert "teacher_etags" in from_s3.outputs.read_state().inputs
    with pytest.raises(Refusal, match=r"recipes\.technique\.teacher: No model is at"):
        queue(taught_by(f"{bucket}/nothing"))


def test_the_teacher_and_the_text_travel_with_the_job(general_text):
    guarded = [*LOCAL, "recipes.technique.kl_weight=1", f"recipes.technique.kl_data={general_text}"]
    on_sagemaker = ["cluster=sm_jobs", "instance_type=g5.xlarge", "dry_run=true"]
    for overrides, key, file in (
        (taught_by("other"), "teacher", "teacher/other/model.safetensors"),
        (guarded, "kl_data", "kl_data/general.txt"),
    ):
        (found,) = [each for each in local_inputs(load(overrides)) if each.key == f"recipes.technique.{key}"]
        assert file in found.files()
        folder = launch(load([*overrides, *on_sagemaker])).folder.path
        assert f"{key}: /opt/ml/input/data/" in (folder / "launch/job/recipe.yaml").read_text()


def test_the_guards_text_counts_by_its_content_and_plain_sft_keeps_its_name(general_text):
    def guarded(text):
        return queue([*LOCAL, "recipes.technique.kl_weight=1", f"recipes.technique.kl_data={text}"])

    copy = Path(shutil.copy(general_text, "copy.txt"))
    assert guarded(copy) == guarded(general_text)
    copy.write_text(copy.read_text() + " More.")
    assert guarded(copy) != guarded(general_text)
    assert queue(LOCAL[:-1])[0].path.name == EXPECTED["stopped_runs"]["lora"]


def test_context_parallelism_is_refused_if_the_teacher_cannot_use_it():
    edit_json("other/config.json", model_type="granite")
    with pytest.raises(Refusal, match="context_parallel=2 cannot be used: for the teacher"):
        queue([*taught_by("other"), "recipes.trainer.devices=2", "recipes.trainer.context_parallel=2"])


def test_the_planner_counts_a_frozen_model_in_memory_and_in_time():
    def planned(*overrides):
        fixed = ["recipes.trainer.strategy=fsdp", "recipes.training.activation_checkpointing=false"]
        job = ["model=Qwen/Qwen3-8B", *ON_AN_H100_NODE, *fixed, "recipes.training.micro_batch_tokens=2048"]
        estimate = plan(load([*job, *overrides])).assessment.estimate
        return estimate.tensors.weights * 8 / 1e9, estimate.step_seconds  # In GB, over all GPUs.

    weights, seconds = planned()
    distill = ["technique=distill", "recipes.technique.teacher=Qwen/Qwen3-32B"]
    with_teacher, slower = planned(*distill)
    assert with_teacher - weights == pytest.approx(32.8 * 2, rel=0.01)
    assert 2.5 < slower / seconds < 3.5  # One forward pass of four times the size, beside a forward and a backward one.
    assert 17 < planned(*distill, "recipes.technique.teacher_load_in_4bit=true")[0] - weights < 21
    guarded, guarded_seconds = planned("recipes.technique.kl_weight=1")
    assert guarded - weights < 2
    assert 1.3 < guarded_seconds / seconds < 1.6
    assert planned("recipes.technique.kl_weight=0")[1] == seconds
    in_full = planned("tuning=full", "recipes.technique.kl_weight=1")[0] - planned("tuning=full")[0]
    assert in_full == pytest.approx(8.2 * 2, rel=0.01)


def test_a_teacher_that_does_not_fit_is_offered_in_4_bits():
    recipe = ["recipes=fine-tuning/qwen/qwen3_1_7b_distill", "cluster=slurm", "recipes.training.cpu_offload=false"]
    planned = plan(
        load([*recipe, "recipes.technique.teacher=Qwen/Qwen3-14B", "recipes.technique.teacher_load_in_4bit=false"])
    )
    assert planned.fits is False
    assert "recipes.technique.teacher_load_in_4bit=true" in planned.alternatives[0].overrides


def general_data(path, *overrides):
    guard = ["recipes.technique.kl_weight=1", f"recipes.technique.kl_data={path}"]
    config = load([*LOCAL, *guard, *overrides])
    assert plan(config).fits
    tokenizer = TokenizerFiles.of(config).load()
    sequences = [example.sequences[0] for example in prepare(config).extra]
    return [tokenizer.decode(each.ids[each.loss_mask].tolist()) for each in sequences]


def write_records(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def test_the_guard_takes_conversations_and_cuts_them_to_the_length_of_a_piece():
    write_records("general.jsonl", [{"prompt": "Hi", "completion": f"{number} " + "zq" * 200} for number in range(3)])
    answers = general_data("general.jsonl", "recipes.technique.kl_max_length=48", "recipes.data.overlong=drop")
    assert [answer[:4] for answer in answers] == ["0 zq", "1 zq", "2 zq"]
    assert all(len(answer) < 100 for answer in answers)
    with pytest.raises(Refusal, match="prompts fill the 2 tokens of a piece"):
        general_data("general.jsonl", "recipes.technique.kl_max_length=2")


def test_general_text_in_an_unknown_column_gets_advice_that_works():
    write_records("general.jsonl", [{"blurb": "Some words. " * 9}] * 3)
    with pytest.raises(Refusal, match=r"kl_data: cannot tell which column .* blurb\. Name it `text`"):
        general_data("general.jsonl")


def test_general_text_has_the_jobs_encoding_and_its_pictures_are_ignored():
    text = "Привет, мир. " * 9
    Path("general.csv").write_bytes(("text,image\n" + f'"{text}",missing.png\n' * 3).encode("cp1251"))
    assert "Привет" in general_data("general.csv", "recipes.data.encoding=cp1251")[0]


def test_a_teacher_takes_the_short_names_that_a_model_does():
    assert load(taught_by("qwen3_8b")).recipes.technique.teacher == "Qwen/Qwen3-8B"
    (folder,) = queue([*LOCAL, "tuning=full", "recipes.run.name=first"])
    shutil.copytree("other", folder.path / "model")
    assert load(taught_by("first")).recipes.technique.teacher == str(folder.path / "model")


def test_the_teachers_context_window_is_checked_before_the_launch(caplog):
    scaled = [*taught_by("other"), "recipes.model.rope_scaling=auto"]
    edit_json("other/config.json", max_position_embeddings=16)
    plan(load(scaled))
    assert "context window of the teacher" not in caplog.text
    plan(load(taught_by("other")))
    assert "past the context window of the teacher, 16 tokens" in caplog.text
    edit_json("other/config.json", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    with pytest.raises(Refusal, match="other has RoPE of type dynamic"):
        queue(scaled)


def test_a_teacher_that_expects_another_prompt_gets_a_warning(caplog):
    plan(load(taught_by("other")))
    assert "The teacher is prompted" not in caplog.text
    template = TokenizerFiles.of(load(LOCAL)).load().chat_template
    Path("other/chat_template.jinja").write_text("Be terse." + template)
    plan(load(taught_by("other")))
    assert "its own chat template gives 'Be terse." in caplog.text


def test_a_plan_counts_the_special_tokens_of_a_teacher_that_is_not_merged_yet():
    from transformers import AutoTokenizer

    (folder,) = queue([*LOCAL, 'recipes.model.special_tokens=["<plan>"]'])
    (folder.path / "model").mkdir()
    tokenizer = AutoTokenizer.from_pretrained("other")
    tokenizer.add_tokens(["<plan>"])
    tokenizer.save_pretrained("other")
    assert plan(load([*taught_by(folder.path), "recipes.model.name_or_path=other"])).fits


def test_a_teacher_that_bitsandbytes_saved_is_refused_before_the_launch():
    edit_json("other/config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    with pytest.raises(Refusal, match=r"saved by bitsandbytes.* recipes\.technique\.teacher_load_in_4bit=true"):
        queue(taught_by("other"))
