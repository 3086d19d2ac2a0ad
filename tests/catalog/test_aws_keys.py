import csv
import re

import pytest

from launcher.recipe.aws import conversions
from launcher.recipe.aws.dialect import RULES
from launcher.recipe.compose import load
from launcher.recipe.composition.overrides import Override
from launcher.recipe.key_rules import find_rule
from launcher.recipe.keys import differences
from launcher.recipe.saved import read_saved
from launcher.support.errors import Refusal
from tests.support.helpers import shared

LLMFT = "recipes=fine-tuning/qwen/llmft_qwen3_8b_seq4k_gpu_sft_lora"
VERL = "recipes=fine-tuning/qwen-0_7_0/verl-sft-qwen-3-8b-lora"
CONFIG = "recipes.training_config"
ARGS = f"{CONFIG}.training_args"
LLMFT_FILE = """\
display_name: Ours
run: {name: ours, results_dir: "${base_results_dir}/${.name}", hf_access_token: null}
trainer: {num_nodes: 1}
scale_config: {2: {training_config: {training_args: {learning_rate: 0.0004}}}}
training_config:
  datasets:
    train_data: {file_path: '', limit: null}
    train_val_split_ratio: 0.9
    preprocessor_cfgs:
      - {type: Seq2SeqTokensProcessor, ignore_prompt_labels: true}
      - {type: DropColumns, column_names: [messages]}
  model_config:
    model_name_or_path: Qwen/Qwen3-8B
    peft_config:
      {use_dora: false, peft_type: lora, r: 16, lora_alpha: 32, lora_dropout: 0.05, target_modules: all-linear}
  training_args:
    {trainer_type: sft, seed: 42, max_len: 4096, train_batch_size: 8, micro_train_batch_size: 1, learning_rate: 1e-4,
     max_epochs: 5, adam_betas: [0.9, 0.95], lr_warmup_ratio: 0.1, max_ckpt_num: 3, merge_weights: true, eval_steps: 0,
     max_samples: 100000000.0}
"""


def changes(base, *overrides):
    before, after = (load(given).model_dump(mode="json") for given in ([base], [base, *overrides]))
    return {key.removeprefix("recipes."): new for key, (_, new) in differences(before, after).items()}


def rows(name):
    with shared(f"facts/{name}").open() as file:
        return list(csv.DictReader(file, delimiter="\t"))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("recipes.model.data.train_dir=/fsx/a", {"data.train": "/fsx/a"}),
        ("recipes.model.data.val_dir=/fsx/b", {"data.val": "/fsx/b", "data.val_fraction": 0}),
        (f"++{CONFIG}.data.train_files=[/a,/b]", {"data.train": ["/a", "/b"]}),
        (f"{ARGS}.training_dir=/fsx/out", {"exp_manager.exp_dir": "/fsx/out"}),
        (f"{CONFIG}.datasets.train_val_split_ratio=0.8", {"data.val_fraction": 0.2}),
        (f"{ARGS}.adam_betas=[0.8,0.9]", {"training.adam_beta1": 0.8, "training.adam_beta2": 0.9}),
        (f"{ARGS}.gradient_clipping=False", {"training.max_grad_norm": 0}),
        (f"{ARGS}.strategy.fsdp_config.sharding_strategy=FULL_SHARD", {"trainer.strategy": "fsdp"}),
        (f"{CONFIG}.model_config.peft_config=null", {"tuning.method": "full"}),
        (f"~{CONFIG}.model_config.peft_config", {"tuning.method": "full"}),
        (f"{CONFIG}.model_config.peft_config.use_dora=true", {"tuning.method": "dora"}),
        (f"{CONFIG}.model.lora_rank=0", {"tuning.method": "full"}),
        (f"{CONFIG}.model.lora_rank=64", {"tuning.rank": 64}),
        (f"{CONFIG}.model.tokenizer_path=/m {CONFIG}.model.path=/m", {"model.name_or_path": "/m"}),
        ("recipes.optim.lr_scheduler.min_lr=2e-5", {"training.min_learning_rate_ratio": 0.2}),
        (
            "recipes.model.train_batch_size=2 recipes.trainer.num_nodes=4",
            {"training.global_batch_size": 64, "trainer.num_nodes": 4},
        ),
        ("recipes.model.train_batch_size=2 recipes.training.global_batch_size=5", {"training.global_batch_size": 5}),
        ("recipes.model.optim.sched.warmup_steps=7", {"training.warmup_steps": 7}),
        ("recipes.model.grad_clip=0.5 recipes.model.do_finetune=true", {"training.max_grad_norm": 0.5}),
        ("recipes.model.optim.sched.name=CosineAnnealing recipes.model.precision=bf16", {}),
        (f"{CONFIG}.model_config.multimodal=true {CONFIG}.data.image_key=images", {}),
        (f"{CONFIG}.data.image_key=photo", {"data.columns.images": "photo"}),
        ("run.name=fixed", {"run.name_prefix": "fixed"}),
        ("recipes.run.name=llmft-deepseek-r1", {"run.name_prefix": "llmft-deepseek-r1"}),
        ("recipes.run.name=mine", {"run.name": "mine"}),
        ("container_mounts=[/fsx]", {"cluster.container_mounts": ["/fsx"]}),
        (f"{ARGS}.eval_steps=-1 {ARGS}.pretrain_mode=false {ARGS}.resume_checkpoint_path=", {}),
    ],
)
def test_a_key_sets_ours(overrides, expected):
    assert changes(LLMFT, *overrides.split()) == expected


def test_a_script_with_every_variable_unset_changes_nothing_and_stays_off_this_machine(cli):
    keys = [
        f"{CONFIG}.model_config.model_name_or_path",
        f"{CONFIG}.datasets.train_data.file_path",
        f"{CONFIG}.datasets.val_data.name",
        f"{ARGS}.training_dir",
        "recipes.run.hf_access_token",
        "+cluster.container_mounts.0",
        "container",
    ]
    result = cli("show", "--json", LLMFT, *(f"{key}=" for key in keys))
    assert result.json() == cli("show", "--json", LLMFT).json() and result.err == ""
    assert result.json()["cluster"]["type"] == "slurm"


def test_a_custom_script_is_a_slurm_job():
    config = load(["training_cfg.entry_script=/fsx/check.py", "container_mounts=[/fsx]"])
    assert (config.cluster.type, config.recipes.technique.entry_script) == ("slurm", "/fsx/check.py")


def test_a_key_with_no_meaning_here_gets_one_line(cli):
    keys = ["git.use_default", "hydra.job.chdir", f"{ARGS}.micro_train_batch_size", "cluster.namespace"]
    result = cli("show", LLMFT, *(f"++{key}=1" for key in keys))
    assert result.out == cli("show", LLMFT).out
    assert [line.partition(" has no effect: ")[0] for line in result.err.splitlines()] == [
        f"warning: {key}" for key in keys
    ]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        (f"{ARGS}.resume_checkpoint_path=/fsx/step9", "would change the result"),
        (f"{CONFIG}.datasets.preprocessor_cfgs.1.ignore_prompt_labels=false", "would change the result"),
        (f"{CONFIG}.model.tokenizer_path=/other", "the tokenizer comes from the model"),
        ("git.repo_url_or_path=/src/fork", "technique=script"),
        (f"{ARGS}.lerning_rate=1e-4", f"Did you mean {ARGS}.learning_rate?"),
        (f"{ARGS}.learning_rate=-1", "(here recipes.training.learning_rate): should be greater than 0"),
        (f"{ARGS}.adam_betas=0.9", "should be a list of two numbers"),
        (f"{CONFIG}.datasets.train_val_split_ratio=most", "should be a number"),
    ],
)
def test_a_key_that_we_cannot_honour_is_refused_under_its_own_name(override, expected):
    with pytest.raises(Refusal) as caught:
        load([LLMFT, override])
    (problem,) = caught.value.problems
    assert problem.startswith(override.partition("=")[0]) and expected in problem


@pytest.mark.slow
def test_a_name_that_a_script_fixes_gives_a_new_run_for_new_data(cli, tmp_path):
    for data in ("/fsx/a", "/fsx/b", "/fsx/a"):
        result = cli(VERL, "run.name=fixed", f"++{CONFIG}.data.train_files={data}", "dry_run=true")
        assert result.status == 0, result.err
    runs = list(tmp_path.glob("results/fixed-*/recipe.yaml"))
    assert sorted(read_saved(run).recipes.data.train for run in runs) == ["/fsx/a", "/fsx/b"]


def test_a_file_in_the_llmft_layout_loads_like_the_name(cli, tmp_path):
    (tmp_path / "ours.yaml").write_text(LLMFT_FILE)
    assert cli("diff", LLMFT.partition("=")[2], "ours.yaml", "--json").json() == {
        "recipes.run.name_prefix": [None, "ours"],
        "instance_type": ["p5.48xlarge", None],
    }
    (line,) = cli("show", "recipes=ours.yaml").err.splitlines()
    assert "no effect" in line and "micro_train_batch_size" in line
    assert changes("recipes=ours.yaml", f"{ARGS}.max_len=512") == {"data.max_length": 512}


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("Qwen/Qwen3-8B", "''", "recipes.model.name_or_path: required"),
        ("DropColumns", "OurOwnFilter", "prepare the data before the job"),
        ("max_len:", "max_lenn:", f"Did you mean {ARGS}.max_len?"),
        ("display_name: Ours", "defaults: [/hydra_config/llmft/default]", "without `defaults`"),
    ],
)
def test_a_faulty_llmft_file(cli, tmp_path, old, new, expected):
    (tmp_path / "ours.yaml").write_text(LLMFT_FILE.replace(old, new))
    result = cli("show", "recipes=ours.yaml")
    assert result.status == 2 and result.err.count("\n") == 1 and expected in result.err


def test_each_rule_leads_somewhere():
    to_come = ("recipes.technique.", "recipes.checkpointless.", "recipes.exp_manager.mlflow")
    for key, rule in RULES.items():
        assert not Override(key, "").is_known, f"{key} is one of our own keys, so its rule never applies"
        assert rule.to or rule.convert or rule.unused or rule.only is not None, key
        assert not rule.convert or callable(getattr(conversions, rule.convert)), key
        assert not rule.to or Override(rule.to, "").is_known or rule.to.startswith(to_come), key
        assert not rule.unused or " " in rule.unused, f"{key} names a reason that does not exist"


@pytest.mark.slow
def test_every_override_in_its_scripts_is_accepted_and_has_an_effect_or_says_so(cli):
    values = {"cluster": "k8s", "cluster_type": "k8s", "recipes": VERL.partition("=")[2], "container_mounts": "[/fsx]"}
    companions = {
        "claimName": ["cluster.persistent_volume_claims.0.mountPath=data"],
        "mountPath": ["cluster.persistent_volume_claims.0.claimName=fsx"],
        "tokenizer_path": [f"{CONFIG}.model.path=7"],
    }
    for row in rows("aws_override_keys.tsv"):
        key = row["key"]
        if row["kind"] == "override":
            is_switch = re.search("use_|is_elastic|hostNetwork|launch_json|chdir", key)
            value = values.get(key, "true" if is_switch else "data" if key.endswith("Path") else "7")
            base = [LLMFT, "cluster=k8s"] if key.startswith("cluster.") and "mounts" not in key else [LLMFT]
            override = f"{row['prefix'].replace('plain', '')}{key}={value}"
            result = cli("show", *base, *companions.get(key.rpartition(".")[2], []), override)
            assert result.status == 0, result.err
            assert f"{key} has no effect" in result.err or result.out != cli("show", *base).out, key


def test_every_key_in_its_recipes_is_known():
    keys = [f"recipes.{row['key(prefix_recipes.)']}" for row in rows("aws_recipe_keys.tsv")]
    indexed = [re.sub(r"\[\w+\]", ".0", key) for key in keys]
    assert [key for key in indexed if not (Override(key, "").is_known or find_rule(RULES, key))] == []


@pytest.mark.slow
def test_the_usual_value_of_each_llmft_key_is_accepted():
    for row in rows("aws_recipe_keys.tsv"):
        if row["family"] == "llmft" and "sft" in row["applies_to"]:
            key = "recipes." + re.sub(r"\[\w+\]", ".0", row["key(prefix_recipes.)"])
            value = re.sub(r" ?x\d+$", "", row["typical_values"].split(" | ")[0])
            if "..." not in value:  # The list cuts long values short.
                load([LLMFT, f"{key}={value}"])


@pytest.mark.parametrize(
    ("cluster", "text", "same_as"),
    [
        ("slurm", "exclusive: True\nsrun_args:\ncontainer_mounts: [null]", []),
        ("k8s", "persistent_volume_claims: [null]\nlabel_selector: null\nray_submission_mode: SidecarMode", []),
        (
            "sm_jobs",
            "sm_jobs_config:\n  inputs: {s3: {train: null}}\n  additional_estimator_kwargs: {max_run: 1800}",
            ["cluster.sm_jobs_config.max_run=1800"],
        ),
    ],
)
def test_a_cluster_file_in_its_style_loads(tmp_path, cluster, text, same_as):
    (tmp_path / "cluster").mkdir()
    (tmp_path / "cluster" / f"{cluster}.yaml").write_text(text)
    assert load([f"cluster={cluster}"], config_dir=tmp_path) == load([f"cluster={cluster}", *same_as])


_DEGREE_4 = {"trainer.context_parallel": 4, "trainer.context_parallel_fallback": True}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (f"{ARGS}.ulysses_sequence_parallel_size=4", _DEGREE_4),
        (f"{ARGS}.ring_attn_size=4 {ARGS}.ulysses_sequence_parallel_size=2", _DEGREE_4),
        (f"{CONFIG}.engine.ulysses_sequence_parallel_size=4", _DEGREE_4),
        (f"{CONFIG}.actor_rollout_ref.actor.ulysses_sequence_parallel_size=4", _DEGREE_4),
        (f"{CONFIG}.actor_rollout_ref.actor.megatron.context_parallel_size=4", _DEGREE_4),
        ("recipes.strategy.context_parallel_size=4", _DEGREE_4),
        ("recipes.model.context_parallel_degree=4", _DEGREE_4),
        (f"{ARGS}.ring_attn_size=4 recipes.trainer.context_parallel=2", {"trainer.context_parallel": 2}),
        (f"{ARGS}.ulysses_sequence_parallel_size=1 {CONFIG}.model.enable_activation_offload=false", {}),
        (f"{CONFIG}.model.enable_activation_offload=true", {"training.activation_offload": True}),
        (f"{CONFIG}.model.tiled_mlp.enabled=true {CONFIG}.model.tiled_mlp.num_shards=4", {"training.tiled_mlp": True}),
    ],
)
def test_long_context_keys_are_carried_over(overrides, expected):
    assert changes(LLMFT, *overrides.split()) == expected


@pytest.mark.parametrize(("override", "degree"), [(None, 4), (2, 2), (1, "auto")])
def test_an_override_replaces_the_degree_of_a_file(tmp_path, override, degree):
    file = tmp_path / "aws.yaml"
    file.write_text(LLMFT_FILE.replace("seed: 42,", "seed: 42, ring_attn_size: 1, ulysses_sequence_parallel_size: 4,"))
    overrides = [f"{ARGS}.ulysses_sequence_parallel_size={override}"] if override else []
    assert load([f"recipes={file}", *overrides]).recipes.trainer.context_parallel == degree
