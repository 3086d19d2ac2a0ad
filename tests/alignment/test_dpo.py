import shutil
import signal
from functools import partial

import pytest
import torch

from launcher.data.prepare import prepare
from tests.alignment.records import pairs
from tests.alignment.support import assert_same_gradients, assert_same_run, keep_gradients
from tests.support.helpers import write_jsonl
from tests.training.faults import run_out_of_memory, send_signal
from tests.training.harness import train
from tests.training.plain import load_plain

FIGURES = ("margin", "accuracy", "chosen_reward", "val_margin", "val_accuracy")


@pytest.fixture(scope="module")
def dpo(tiny, tmp_path_factory):
    data = write_jsonl(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", pairs(20))
    return [
        *tiny,
        "technique=dpo",
        f"recipes.data.train={data}",
        "recipes.training.learning_rate=2e-3",
        "recipes.training.global_batch_size=5",
        "recipes.training.micro_batch_tokens=250",
    ]


@pytest.fixture(scope="module")
def job(dpo):
    return [*dpo, "recipes.data.val_fraction=0.25", "recipes.training.epochs=2", "recipes.technique.sft_weight=0.1"]


def trl_loss(policy, reference, examples, folder, **settings):
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    def turns(role, text):
        return [{"role": role, "content": text}]

    rows = [
        {key: turns("user" if key == "prompt" else "assistant", text) for key, text in p.items()} for p in pairs(20)[:5]
    ]
    arguments = DPOConfig(str(folder), use_cpu=True, bf16=False, report_to=[], **settings)
    tokenizer = AutoTokenizer.from_pretrained(reference.name_or_path)
    trainer = DPOTrainer(
        policy, reference, arguments, train_dataset=Dataset.from_list(rows), processing_class=tokenizer
    )
    features = list(trainer.train_dataset)
    for feature, example in zip(features, examples, strict=True):
        for side, tokens in zip(("chosen_ids", "rejected_ids"), example.sequences, strict=True):
            feature[side].pop()  # TRL also trains the newline that follows the stop token.
            assert feature["prompt_ids"] + feature[side] == tokens.ids.tolist()
    loss = trainer.compute_loss(policy.train(), trainer.data_collator(features))
    loss.backward()
    return loss.item(), {name: values[-1] for name, values in trainer._metrics["train"].items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tuning", "ours", "theirs"),
    [
        ("lora", ["beta=0.3", "sft_weight=0.5"],
         {"beta": 0.3, "loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]}),
        ("full", ["loss=ipo", "beta=0.5"], {"beta": 0.5, "loss_type": ["ipo"]}),
        # TRL smooths only in its robust loss, which is ours with the flipped term negated and a divisor:
        # (1 - e) L + e L' = 2 (1 - e) L - (1 - 2 e) robust.
        ("lora", ["label_smoothing=0.2"],
         {"label_smoothing": 0.2, "loss_type": ["sigmoid", "robust"], "loss_weights": [1.6, -0.6]}),
    ],
)  # fmt: skip
def test_loss_and_gradients_match_trl(dpo, tiny_model, tmp_path, tuning, ours, theirs):
    """At the second step, when the model has left the reference."""
    same = [*dpo, f"tuning={tuning}", "recipes.data.limit=5", *(f"recipes.technique.{each}" for each in ours)]
    first = train(tmp_path / "one", [*same, "recipes.training.max_steps=1"]).succeeded()
    hook = partial(keep_gradients, tmp_path / "gradients.pt")
    second = train(tmp_path / "two", [*same, "recipes.training.max_steps=2"], fault=hook).succeeded()
    policy = load_plain(first.outputs.model_dir, tiny_model if tuning == "lora" else None)
    for name, weight in policy.named_parameters():
        weight.requires_grad_(tuning == "full" or "lora_" in name)
    examples = prepare(first.folder.config()).train
    loss, metrics = trl_loss(policy, load_plain(tiny_model), [examples[i] for i in range(5)], tmp_path, **theirs)
    row = second.outputs.metrics()[1]
    assert row["margin"] > 0.05
    assert row["loss"] == pytest.approx(loss, abs=1e-4)
    assert (row["margin"], row["accuracy"]) == pytest.approx(
        (metrics["rewards/margins"], metrics["rewards/accuracies"]), abs=1e-4
    )
    assert_same_gradients(torch.load(tmp_path / "gradients.pt")[1], policy)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tuning", "strategy"), [("lora", "ddp"), ("full", "fsdp"), pytest.param("qlora", "fsdp", marks=pytest.mark.full)]
)
def test_two_processes_agree_with_one_though_one_runs_out_of_memory(job, finished, tmp_path, tuning, strategy):
    reference = finished(*job, f"tuning={tuning}")
    assert reference.column("val_accuracy")[-1] == 1 and reference.column("accuracy")[0] == 0
    overrides = [*job, f"tuning={tuning}", f"recipes.trainer.strategy={strategy}"]
    run = train(tmp_path / "run", overrides, 2, partial(run_out_of_memory, 0, 2, 150, False, False))
    assert "Out of memory" in run.log
    assert_same_run(run, reference, *FIGURES)


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["kept", "lost"])
def test_a_killed_full_run_resumes_against_the_same_reference(job, finished, tmp_path, cache):
    overrides = [*job, "tuning=full", "recipes.exp_manager.save_steps=1"]
    killed = train(tmp_path / "run", overrides, fault=partial(send_signal, 0, 4, signal.SIGKILL))
    assert killed.statuses == [-signal.SIGKILL]
    if cache == "lost":
        shutil.rmtree(killed.outputs.checkpoints_dir / "reference")
    resumed = train(tmp_path / "run", overrides)
    assert "Continuing from" in resumed.log
    assert resumed.log.count("Reference log-probabilities (train)") == (1 if cache == "kept" else 2)
    assert_same_run(resumed, finished(*job, "tuning=full"), *FIGURES)


@pytest.mark.slow
def test_an_earlier_adapter_is_the_start_and_the_reference(job, finished, tmp_path):
    earlier = finished(*job, "tuning=lora", "recipes.exp_manager.merge=true")
    again = [*job, "recipes.training.max_steps=1", "recipes.trainer.strategy=fsdp"]
    continued = train(tmp_path / "adapter", [*again, f"recipes.model.adapter={earlier.folder.path}"], 2).succeeded()
    merged = train(
        tmp_path / "merged", [*again, f"recipes.model.name_or_path={earlier.outputs.merged_dir}"]
    ).succeeded()
    assert continued.column("margin") == pytest.approx([0], abs=1e-5)
    assert continued.column("loss") == pytest.approx(merged.column("loss"), abs=1e-4)  # By the SFT term.
    assert continued.column("loss")[0] < earlier.column("loss")[0] - 0.01


@pytest.mark.parametrize(
    ("overrides", "told"),
    [
        ([], "Add recipes.tuning.rank=4 tuning=dora"),
        (["tuning=full"], "merge it with `hyperlaunch export`"),
        (["recipes.model.adapter=."], "holds no adapter_config.json"),
    ],
)
def test_an_adapter_that_cannot_be_continued_is_refused(cli, tmp_path, overrides, told):
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "adapter_config.json").write_text('{"r": 4, "lora_alpha": 32, "use_dora": true}')
    result = cli("show", "technique=dpo", "recipes.model.adapter=old", *overrides)
    assert result.status == 2 and told in result.err
