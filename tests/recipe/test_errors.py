import pytest

from launcher.recipe.compose import load


def test_all_problems_come_at_once_and_without_a_traceback(cli):
    result = cli(
        "+recipes.training.lerning_rate=1e-4",
        "recipes.tuning.rank=-4",
        "recipes.data.max_length=banana",
        "recipes.data.train=absent.jsonl",
        "model=qwen3_8",
        "recipes.trainer.strategy=fsdb",
        "stray",
    )
    assert (result.status, result.out) == (2, "")
    lines = result.err.splitlines()
    assert len(lines) == 7 and all(line.startswith("error: ") for line in lines)
    for expected in (
        "Did you mean recipes.training.learning_rate?",
        "recipes.tuning.rank: should be greater than or equal to 1; got '-4'",
        "recipes.data.max_length: should be a valid integer; got 'banana'",
        "recipes.data.train: absent.jsonl",
        "Did you mean qwen3_8b",
        "Did you mean fsdp?",
        "'stray' is not an override",
    ):
        assert expected in result.err


def test_hydra_full_error_adds_the_traceback(cli, monkeypatch):
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    result = cli("recipes.tuning.rank=0")
    assert result.status == 2 and "Traceback" in result.err


@pytest.mark.parametrize(
    ("override", "meant"),
    [
        ("recipes.training.epoch=2", "recipes.training.epochs"),
        ("++recipes.trainig.epochs=2", "recipes.training.epochs"),
        ("recipe.data.train=x", "recipes.data.train"),
        ("data.train=x", "recipes.data.train"),
        ("learning_rate=1e-4", "recipes.training.learning_rate"),
        ("recipes.training.lr=1e-4", "recipes.training.learning_rate"),
        ("recipes.training.batch_size=4", "recipes.training.global_batch_size"),
        ("recipes.trainer.epochs=2", "recipes.training.epochs"),
        ("recipes.training.epoch=", "recipes.training.epochs"),
        ("~recipes.data.limt", "recipes.data.limit"),
        ("dryrun=true", "dry_run"),
        ("recipe=demo", "recipes"),
        ("cluster=slrum", "slurm"),
        ("cluster_type=k8", "k8s"),
        ("tuning=QLoRA", "qlora"),
        ("recipes.tuning.method=lorra", "lora"),
        ("recipes=qwen3_8b_qlora_fsdp", "fine-tuning/qwen/qwen3_8b_qlora_fsdp"),
        ("recipes=fine-tuning/qwen/qwen3_8b_qlora_fdsp", "fine-tuning/qwen/qwen3_8b_qlora_fsdp"),
        ("recipes=llmft_qwen3_8b_seq4k_gpu_sft_lor", "fine-tuning/qwen/llmft_qwen3_8b_seq4k_gpu_sft_lora"),
    ],
)
def test_a_misspelling_gets_the_intended_word(refused, override, meant):
    (problem,) = refused(override)
    assert f"Did you mean {meant}" in problem


@pytest.mark.parametrize(
    "override",
    [
        "recipes.training.learning_rate=-1",
        "recipes.training.learning_rate=100",
        "recipes.training.learning_rate=nan",
        "recipes.training.global_batch_size=2.5",
        "recipes.training.epochs=null",
        "recipes.training.micro_batch_tokens=0",
        "recipes.exp_manager.merge=perhaps",
        "recipes.model.name_or_path=./absent",
        "recipes.model.chat_template=absent.jinja",
        "recipes.tuning.target_modules=[]",
        "recipes.tuning.target_modules=[q_proj",
        "recipes.tuning.target_modules.4=q_proj",
        "recipes.data=text",
        "recipes.run.name=../outside",
        "recipes.run.name=/etc/run",
        "recipes.run.name=..",
        f"recipes.run.name={'n' * 300}",
        "env_vars.2FAST=1",
        "cluster.partition=gpu",
        "recipes=absent.yaml",
        f"recipes={'x' * 5000}",
        f"model={'x' * 5000}",
    ],
    ids=lambda override: override[:50],
)
def test_a_bad_value_names_its_key(refused, override):
    (problem,) = refused(override)
    assert problem.startswith(override.partition("=")[0]) and len(problem) < 400


def test_a_misspelt_cluster_brings_no_errors_in_its_wake(refused):
    assert len(refused("cluster=slrum", "cluster.partition=gpu", "recipes.data.train=/fsx/chats.jsonl")) == 1


def test_cluster_type_selects_the_cluster_and_may_not_contradict_it(refused):
    assert load(["cluster_type=k8s"]).cluster.type == "k8s"
    assert load(["cluster_type=k8s", "cluster=k8s"]).cluster.type == "k8s"
    assert refused("cluster_type=k8s", "cluster=slurm") == [
        "cluster_type=k8s contradicts cluster=slurm. Give one of them."
    ]


def test_a_path_on_the_cluster_need_not_exist_here():
    assert load(["cluster=slurm", "recipes.data.train=/fsx/chats.jsonl"]).recipes.data.train == "/fsx/chats.jsonl"


def test_a_setting_without_effect_is_reported(cli):
    result = cli("show", "tuning=full", "recipes.tuning.rank=8")
    assert result.err == "warning: recipes.tuning.rank has no effect: full tuning has no adapters.\n"
