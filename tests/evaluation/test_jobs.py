"""Real workers on a tiny model, held to plain transformers."""

import json
import os
import signal
from functools import partial
from pathlib import Path

import pytest

from launcher.data.prepare import examine
from launcher.support.aws import aws_client
from launcher.support.errors import EXIT_FAILED, EXIT_STOPPED
from launcher.support.store import split_uri
from launcher.training.generation.model_generator import ModelGenerator
from tests.alignment.records import pairs
from tests.evaluation.support import KEY, Plain, assert_same_results, predictions, results, scores
from tests.support import tiny
from tests.support.helpers import write_jsonl
from tests.training.harness import train
from tests.training.planted import leaking_mask, plant

pytestmark = pytest.mark.slow
OWN = Path(__file__).with_name("own_metrics.py")


@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_end_of_training_scores_the_saved_model_and_its_base(tuned, tiny_model, records, method):
    run = tuned(method)
    saved = Plain(tiny_model, run.outputs.model_dir) if method == "lora" else Plain(run.outputs.model_dir)
    found = scores(run)
    assert list(found) == ["perplexity", "exact_match", "loose_match", "f1", "rouge1", "rouge2", "rougeL"]
    for role, plain in (("model", saved), ("base", Plain(tiny_model))):
        answers = [plain.answer(record["question"]) for record in records]
        assert [row["prediction"] for row in predictions(run, role)] == answers
        right = sum(answer.strip() == record["answer"] for answer, record in zip(answers, records, strict=True))
        assert found["exact_match"][role]["value"] == right / len(records)
        assert found["perplexity"][role]["value"] == pytest.approx(plain.perplexity(records), rel=1e-4)
    assert found["perplexity"]["difference"]["high"] < 0 < found["exact_match"]["difference"]["low"]
    assert run.outputs.read_state().state == "finished"


@pytest.mark.parametrize(
    ("method", "processes", "strategy"),
    [
        pytest.param("lora", 1, "ddp", marks=pytest.mark.full),
        ("lora", 3, "ddp"),
        ("full", 2, "fsdp"),
        pytest.param("lora", 3, "fsdp", marks=pytest.mark.full),
        pytest.param("dora", 2, "fsdp", marks=pytest.mark.full),
        pytest.param("qlora", 2, "fsdp", marks=pytest.mark.full),
        pytest.param("full", 8, "ddp", marks=pytest.mark.full),
    ],
)
def test_a_runs_folder_gives_the_same_result_with_any_parallelism(
    tuned, of_the_run, tmp_path, method, processes, strategy
):
    run = train(tmp_path / "run", [*of_the_run(method), f"recipes.trainer.strategy={strategy}"], processes)
    assert_same_results(run, tuned(method))


@pytest.mark.parametrize(
    ("method", "context_parallel"),
    [("full", 1), pytest.param("lora", 1, marks=pytest.mark.full), pytest.param("lora", 2, marks=pytest.mark.full)],
)
def test_the_end_of_a_sharded_training(tuned, training, tmp_path, method, context_parallel):
    parallelism = ["recipes.trainer.strategy=fsdp", f"recipes.trainer.context_parallel={context_parallel}"]
    run = train(tmp_path / "run", [*training, f"tuning={method}", *parallelism], 2)
    ours, theirs = (scores(each)["perplexity"] for each in (run, tuned(method)))
    assert ours["base"] == pytest.approx(theirs["base"], rel=1e-4)
    assert ours["model"] == pytest.approx(theirs["model"], rel=0.02)


def test_sampling_in_bfloat16_gives_the_same_answers_on_any_number_of_processes(of_the_run, tmp_path):
    overrides = [*of_the_run(), "recipes.model.dtype=bfloat16", f"{KEY}.temperature=1.5", f"{KEY}.metrics=[f1]"]
    alone, together = train(tmp_path / "one", overrides), train(tmp_path / "two", overrides, 2)
    assert_same_results(together, alone)
    assert len({row["prediction"] for row in predictions(alone)}) > 10


def count_batches(log, stop_after, rank):
    complete = ModelGenerator.generate

    def counted(self, *arguments):
        done = complete(self, *arguments)
        with log.open("a") as file:
            file.write("x")
        if log.stat().st_size == stop_after:
            os.kill(os.getpid(), signal.SIGTERM)
        return done

    ModelGenerator.generate = counted


@pytest.mark.parametrize("at_end", [pytest.param(False, marks=pytest.mark.full), True])
def test_a_stopped_evaluation_goes_on_with_more_processes_and_repeats_no_batch(
    tuned, of_the_run, training, tmp_path, at_end
):
    overrides, log = training if at_end else of_the_run(), tmp_path / "batches"
    stopped = train(tmp_path / "run", overrides, fault=partial(count_batches, log, 8))
    assert (stopped.statuses, stopped.outputs.read_state().state) == ([EXIT_STOPPED], "stopped")
    assert stopped.outputs.model_dir.is_dir() == at_end and not (stopped.outputs.path / "eval.json").exists()
    assert_same_results(train(tmp_path / "run", overrides, 2, partial(count_batches, log, None)), tuned("lora"))
    assert log.stat().st_size == 2 * 6


def test_rewards_get_the_columns_of_a_seeded_sample_and_what_fails_is_left_out(of_the_run, records, tmp_path):
    metrics = f"{KEY}.metrics=[{OWN}:length_by_level,{OWN}:picky,regex]"
    overrides = [metrics, f"{KEY}.reward_pattern=low", f"{KEY}.sample=12", f"{KEY}.base=none"]
    run = train(tmp_path / "run", [*of_the_run(), *overrides], 2)
    found, rows = scores(run), predictions(run)
    lines = [int(row["origin"].rpartition(" ")[2]) for row in rows]
    assert len(set(lines)) == 12 and lines != list(range(1, 13))
    levels = [records[line - 1]["level"] for line in lines]
    lengths = [len(row["prediction"]) * level for row, level in zip(rows, levels, strict=True)]
    assert found["length_by_level"]["model"]["value"] == pytest.approx(sum(lengths) / 12)
    assert found["regex"]["model"]["value"] == sum("low" in row["prediction"] for row in rows) / 12
    assert (found["picky"]["unscored"], found["picky"]["model"]["value"]) == (levels.count(0), 1)
    assert "not at level 0" in results(run)["notes"][-1] and found["picky"]["base"] is None
    assert (results(run)["data"]["examples"], results(run)["data"]["of"]) == (12, 21)


def test_inference_needs_no_reference_and_reports_what_it_drops(tiny_model, short, tmp_path):
    data = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "Hello"}, {"prompt": "x" * 99}, {"prompt": "Bye"}])
    overrides = [f"model={tiny_model}", f"{KEY}.data={data}", f"{KEY}.metrics=inference", "recipes.data.max_length=64"]
    run = train(tmp_path / "run", ["technique=evaluate", *overrides, *short])
    assert results(run)["scores"] == [] and "Dropped" in results(run)["notes"][0]
    expected = [(prompt, Plain(tiny_model).answer(prompt)) for prompt in ("Hello", "Bye")]
    assert [(row["prompt"], row["prediction"]) for row in predictions(run)] == expected


def test_a_failed_evaluation_leaves_the_model_and_is_fixed_without_training_again(training, tmp_path):
    overrides = [*training, "recipes.training.max_steps=2"]
    failed = train(tmp_path / "run", [*overrides, f"{KEY}.metrics=gsm8k"], 2)
    assert failed.statuses == [EXIT_FAILED] * 2 and "neither a number" in failed.outputs.failure()["message"]
    assert failed.outputs.model_dir.is_dir() and len(predictions(failed)) == 21
    rows = failed.outputs.metrics()
    (notes := failed.outputs.predictions_dir / "notes.txt").write_text("the user's own")
    fixed = train(tmp_path / "run", [*overrides, f"{KEY}.metrics=f1"])
    assert notes.is_file()
    assert list(scores(fixed)) == ["f1"] and fixed.outputs.metrics() == rows
    assert "Starting from the adapter" not in fixed.log  # The evaluation loads one from a temporary folder.


def test_the_end_of_training_does_not_use_what_the_self_check_turned_off(training, tiny_model, records, tmp_path):
    overrides = [*training, "recipes.training.max_steps=1", "recipes.training.self_check=true"]
    run = train(tmp_path / "run", [*overrides, f"{KEY}.metrics=[perplexity]"], 2, partial(plant, leaking_mask, None))
    assert "packing" in run.succeeded().outputs.read_state().self_check["disabled"]
    expected = Plain(tiny_model).perplexity(records)
    assert scores(run)["perplexity"]["base"]["value"] == pytest.approx(expected, rel=1e-4)


def test_val_fraction_is_evaluated_on_the_records_that_were_held_out(tiny_model, short, tmp_path):
    data = write_jsonl(tmp_path / "pairs.jsonl", pairs(12))
    overrides = [f"model={tiny_model}", "technique=dpo", f"recipes.data.train={data}", "recipes.data.val_fraction=0.25"]
    run = train(tmp_path / "run", [*overrides, f"{KEY}.at_end=true", *short]).succeeded()
    held_out = [example.origin for example in map(examine(run.folder.config()).val.examples.__getitem__, range(3))]
    for name in ("model", "base-perplexity"):
        assert [row["origin"] for row in predictions(run, name)] == held_out
    assert all(row["reference"].startswith("It is") for row in predictions(run))


def test_raw_text_gets_its_perplexity_and_a_base_of_another_vocabulary_is_not_compared(tiny_model, tmp_path):
    other = tiny.save_tiny_model(tmp_path / "other", vocab_size=260)
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(["Once"])
    tokenizer.save_pretrained(other)
    (tmp_path / "book.txt").write_text("Once upon a time. " * 20)
    overrides = [f"model={tiny_model}", f"{KEY}.data={tmp_path}/book.txt", f"{KEY}.base={other}"]
    run = train(tmp_path / "run", ["technique=evaluate", *overrides, "recipes.data.max_length=100"])
    (score,) = results(run)["scores"]
    assert (score["metric"], score["examples"], score["base"]) == ("perplexity", 4, None)
    assert "another vocabulary" in results(run)["notes"][0]


def test_an_adapter_on_s3_is_found_by_the_job_and_the_results_are_copied_there(
    tuned, data_file, short, bucket, tmp_path
):
    client, name = aws_client("s3"), split_uri(bucket)[0]
    for path in tuned("lora").outputs.model_dir.iterdir():
        client.upload_file(str(path), name, f"run/model/{path.name}")
    overrides = [f"recipes.model.name_or_path={bucket}/run", f"{KEY}.data={data_file}", f"{KEY}.copy_to={bucket}/out"]
    run = train(tmp_path / "run", ["technique=evaluate", "cluster=slurm", "hardware.gpu_count=0", *overrides, *short])
    assert_same_results(run, tuned("lora"))
    copied = json.load(client.get_object(Bucket=name, Key="out/eval.json")["Body"])
    assert copied["scores"] == results(run)["scores"]
    assert all(client.head_object(Bucket=name, Key=f"out/{file}") for file in copied["predictions"])


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.full)])
def test_from_the_command_line(cli, tuned, of_the_run, tmp_path, devices):
    command = [*of_the_run(), f"recipes.trainer.devices={devices}", f"{KEY}.metrics=[exact_match]"]
    launched = cli(*command)
    assert launched.status == 0, launched.err
    (written,) = tmp_path.glob("results/*/eval.json")
    assert json.loads(written.read_text())["scores"] == [scores(tuned("lora"))["exact_match"]]
    assert "exact_match" in launched.out and "finished already" in cli(*command).out
