"""The planner's choice of tiling, context parallelism and activation offload, and what it counts for them."""

from dataclasses import replace

import numpy as np
import pytest
import yaml

from launcher.api import load
from launcher.cli.plan_view import print_plan
from launcher.data.examples import DataProfile, Example, TokenSequence
from launcher.planning import search
from launcher.planning.assessment import assess
from launcher.planning.estimation.speed import TYPICAL, SpeedModel
from launcher.planning.hardware import Instance
from launcher.planning.machines import scheduler_limit_gib
from launcher.planning.report import assessment_json
from tests.planning.jobs import TWO_L40S, job

LLAMA_8B = "llama3_1_8b_instruct"
NONE, TILED = (False, 1, False), (True, 1, False)
DEGREE = "recipes.trainer.context_parallel"


def long_job(model, tuning, gpus, length, *more):
    instance = "p5.4xlarge" if gpus == 1 else "p5.48xlarge"
    sizes = [f"recipes.trainer.num_nodes={max(1, gpus // 8)}", f"recipes.data.max_length={length}"]
    return job(model, tuning, instance, "cluster=slurm", "recipes.training.max_steps=10", *sizes, *more)


def assessed(overrides, data=None):
    return assess(load(overrides), data)


def reported(overrides):
    return assessment_json(assessed(overrides))


def options(plan):
    return plan.tiled_mlp, plan.context_parallel, plan.activation_offload


def profile(lengths):
    """The profile of examples of these lengths, which share nothing. Their tokens are not made."""

    class Examples(list):
        label_counts = property(lambda self: self.lengths)
        lengths = property(lambda self: np.array(lengths))

    ids = [np.array([number, 1], dtype=np.int32) for number in range(len(lengths))]
    found = DataProfile.of(Examples(Example((TokenSequence(each, each > 0),), "made up") for each in ids))
    return replace(found, shared_within=0, shared_between=0)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (long_job(LLAMA_8B, "qlora", 1, 65_536), NONE),
        (long_job(LLAMA_8B, "qlora", 1, 160_000), TILED),
        (long_job(LLAMA_8B, "qlora", 1, 400_000), (True, 1, True)),
        (long_job("llama3_3_70b_instruct", "qlora", 1, 100_000), (True, 1, True)),
        (long_job(LLAMA_8B, "full", 8, 65_536), NONE),
        (long_job(LLAMA_8B, "full", 8, 131_072), TILED),
        (long_job(LLAMA_8B, "full", 8, 500_000), (True, 4, False)),
        (long_job(LLAMA_8B, "full", 8, 2_000_000), (True, 8, True)),
        (long_job("qwen3_32b", "full", 32, 131_072), (False, 4, False)),
        # A larger degree than memory needs gives the idle GPUs work.
        (long_job(LLAMA_8B, "full", 8, 131_072, "recipes.training.global_batch_size=2"), (False, 4, False)),
        # Recurrent layers rule out context parallelism.
        (long_job("qwen3_5_9b", "full", 8, 262_144), (True, 1, True)),
    ],
)
def test_auto_adds_the_cheapest_options_that_leave_headroom(overrides, expected, monkeypatch):
    result = assessed(overrides)
    assert result.is_comfortable and options(result.plan) == expected
    machines = result.machines
    monkeypatch.setattr(search, "free_host_gib", lambda: machines.usable_host_gib - 2 * machines.devices)
    found = Instance("this node", machines.devices, gpu="NVIDIA H100 80GB HBM3", gpu_memory_mib=79_600)
    assert options(search.choose_plan(result.config, found, machines.nodes, machines.devices, None)) == expected


def test_four_million_tokens_fit_on_one_node():
    assert assessed(long_job(LLAMA_8B, "full", 8, 4_000_000)).fits


def test_a_short_job_that_fits_tries_no_option(monkeypatch):
    monkeypatch.delattr(search, "further_options")
    for overrides in ([TWO_L40S], job("qwen3_32b", "lora", "g5.16xlarge", "recipes.data.max_length=16384")):
        assert options(assessed([*overrides, "cluster=slurm"]).plan) == NONE


def test_the_users_own_options_are_kept():
    own = ["recipes.training.tiled_mlp=true", "recipes.training.activation_offload=true", f"{DEGREE}=2"]
    plan = assessed(long_job(LLAMA_8B, "lora", 8, 1024, *own)).plan
    assert options(plan) == (True, 2, True) and plan.checkpointed(32) == 32
    plan = assessed(long_job(LLAMA_8B, "full", 8, 500_000, f"{DEGREE}=2", "recipes.training.tiled_mlp=false")).plan
    assert options(plan) == (False, 2, True)


@pytest.mark.parametrize("key", ["training.tiled_mlp=false", "training.activation_offload=false"])
def test_an_option_that_was_turned_off_is_offered(plan, key):
    content = plan(*long_job(LLAMA_8B, "qlora", 1, 450_000, f"recipes.{key}"))
    assert content["fits"] is False
    assert [f"recipes.{key.replace('false', 'auto')}"] in [each["overrides"] for each in content["alternatives"]]


def test_a_short_job_is_offered_the_option_that_only_just_fits(plan):
    overrides = [TWO_L40S, "recipes.trainer.strategy=ddp"]
    offers = [each["overrides"] for each in plan(*overrides)["alternatives"]]
    offer = next(each for each in offers if "context_parallel" in each[0] or "activation_offload" in each[0])
    assert plan(*overrides, *offer)["fits"]


def test_a_degree_is_refused_unless_another_trainer_gave_it():
    overrides = long_job(LLAMA_8B, "full", 8, 500_000)
    assert "does not divide the 8" in assessed([*overrides, f"{DEGREE}=3"]).problems[0]
    content = reported([*overrides, "recipes.training_config.training_args.ulysses_sequence_parallel_size=3"])
    assert content["fits"] and content["context_parallel"] == 4
    assert "does not divide the 8" in content["warnings"][0]


def test_an_elastic_job_needs_a_degree_that_suits_each_size():
    elastic = ["recipes.elastic_policy.is_elastic=true", "recipes.elastic_policy.min_nodes=2"]
    overrides = long_job(LLAMA_8B, "full", 32, 500_000, *elastic)
    assert "of 3 nodes" in assessed([*overrides, f"{DEGREE}=16"]).problems[0]
    assert assessed([*overrides, f"{DEGREE}=8"]).fits


def test_options_without_effect_are_reported(cli):
    offload = "recipes.training.activation_offload=true"
    result = cli(
        "plan", *long_job(LLAMA_8B, "lora", 1, 1024, offload, "recipes.training.activation_checkpointing=false")
    )
    assert "activation_offload has no effect" in result.err and "activation offload" not in result.out
    content = reported(
        long_job(LLAMA_8B, "lora", 1, 1024, offload, "recipes.training.disabled_optimizations=[activation_offload]")
    )
    assert not content["activation_offload"] and "has no effect" in content["warnings"][0]


def test_host_ram_holds_the_inputs_of_all_the_nodes_ranks():
    overrides = long_job(LLAMA_8B, "full", 8, 2**21)
    content = reported(overrides)
    assert content["long_context"]["offloaded_activations_gib"] == 32 * 2**21 * 4096 * 2 / 2**30 == 512
    short = reported(long_job(LLAMA_8B, "full", 8, 1024))
    assert content["host_ram_gib"] == pytest.approx(short["host_ram_gib"] + 512) and short["long_context"] is None
    for limit in ("hardware.host_ram_gib=600", "cluster.mem=600G"):
        (problem,) = assessed([*overrides, limit, "recipes.training.cpu_offload=false"]).problems
        assert "host memory" in problem and "512 of them for offloaded activations" in problem


@pytest.mark.parametrize(
    ("overrides", "gib"),
    [
        ("cluster=slurm", None),
        ("cluster=slurm cluster.mem=0", None),
        ("cluster=slurm cluster.mem=2048", 2),
        ("cluster=slurm cluster.mem=1tb", 1024),
        ("cluster=k8s +cluster.resources.limits.memory=96Gi", 96),
    ],
)
def test_the_schedulers_memory_limit(overrides, gib):
    assert scheduler_limit_gib(load(overrides.split())) == gib


def test_the_job_avoids_offload_if_it_finds_too_little_host_ram(monkeypatch):
    config = load(long_job("qwen3_32b", "lora", 8, 65_536))
    l40s = Instance("this node", 8, gpu="NVIDIA L40S", gpu_memory_mib=44_000)

    def chosen(free_gib, config=config):
        monkeypatch.setattr(search, "free_host_gib", lambda: free_gib)
        return search.choose_plan(config, l40s, 1, 8, None)

    assert chosen(1000).activation_offload
    assert not chosen(100).activation_offload and chosen(100).context_parallel > 1
    assert chosen(1, load(long_job(LLAMA_8B, "full", 8, 1_000_000))).activation_offload  # Nothing else could run.


def seconds_per_token(overrides, data=None, **changes):
    result = assessed(overrides, data)
    return 1 / SpeedModel(result.job, result.machines, replace(result.plan, **changes), TYPICAL).tokens_per_second(None)


def test_attention_is_quadratic_unless_it_slides():
    def growth(model):
        return np.divide(*(seconds_per_token(long_job(model, "qlora", 1, length)) for length in (400_000, 200_000)))

    assert growth("mistral_7b_instruct_v0_3") == pytest.approx(1.9, abs=0.1)
    assert growth("mistral_7b_instruct_v0_1") == pytest.approx(1, abs=0.1)


def test_time_follows_the_datas_real_lengths():
    """Half of the tokens are in examples of 400,000, though the mean length is under 2,000."""
    overrides = long_job(LLAMA_8B, "qlora", 1, 400_000, "recipes.training.global_batch_size=802")
    mixed = profile([400_000] * 2 + [1000] * 800)
    assert mixed.length_quantiles == (1000,) * 8 + (400_000,) * 8
    assert seconds_per_token(overrides, mixed) / seconds_per_token(overrides) == pytest.approx(0.53, abs=0.03)


def test_all_ranks_wait_for_a_steps_longest_example():
    overrides = long_job(LLAMA_8B, "lora", 8, 100_000, "recipes.training.global_batch_size=8")
    mixed = profile([100_000] * 100 + [1000] * 300)  # A step has a long one with a chance of 90%.
    step_seconds = [seconds_per_token(overrides, mixed) * mixed.tokens / 400, seconds_per_token(overrides) * 100_000]
    assert np.divide(*step_seconds) == pytest.approx(0.9, abs=0.02)


def test_the_all_to_all_is_slower_across_nodes_and_without_nvlink():
    def share(degree, *more):
        content = reported(long_job(LLAMA_8B, "lora", 16, 65_536, f"{DEGREE}={degree}", *more))
        return content["long_context"]["time_shares"]["all_to_all"]

    assert share(1) == 0 < share(8) < 0.03
    assert share(16) > 3 * share(8) and share(8, "instance_type=g6e.48xlarge") > 5 * share(8)


def test_tiles_cost_recomputation_and_offload_costs_what_compute_does_not_hide():
    overrides = long_job("qwen3_0_6b", "lora", 1, 4096, "recipes.training.activation_checkpointing=true")
    plain = seconds_per_token(overrides)
    assert 1 < seconds_per_token(overrides, tiled_mlp=True) / plain < 1.1
    assert seconds_per_token(overrides, activation_offload=True) > plain  # A narrow model's layers are too quick.
    assert reported(long_job(LLAMA_8B, "qlora", 1, 400_000))["long_context"]["time_shares"]["activation_offload"] == 0


def test_the_plan_shows_the_options_and_an_earlier_plan_still_prints(plan, capsys):
    content = plan(*long_job(LLAMA_8B, "full", 8, 2**21))
    print_plan(content)
    text = " ".join(capsys.readouterr().out.split())
    assert "tiled MLP, context parallelism over 8, activation offload" in text
    assert "512.0 GiB of offloaded activations" in text and "% attention" in text
    new_keys = ("tiled_mlp", "context_parallel", "activation_offload", "long_context")
    print_plan({key: value for key, value in content.items() if key not in new_keys})
    assert "offload" not in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("length", "given", "minutes", "warning"),
    [
        (8192, [], 30, None),
        (2_000_000, [], 160, None),
        (2_000_000, ["recipes.trainer.timeout_minutes=45"], 45, "Set recipes.trainer.timeout_minutes=160"),
        (2_000_000, ["cluster.time_limit=24:00:00"], 160, "Set cluster.signal_delay_s=4980"),
        (2_000_000, ["cluster.exclusive=false"], 160, "Set cluster.mem="),
    ],
)
def test_a_launch_allows_for_a_micro_batch_of_an_hour(cli, tmp_path, length, given, minutes, warning):
    result = cli(*long_job(LLAMA_8B, "full", 8, length, *given), "dry_run=true", f"base_results_dir={tmp_path}")
    (saved,) = tmp_path.glob("*/recipe.yaml")
    assert yaml.safe_load(saved.read_text())["recipes"]["trainer"]["timeout_minutes"] == minutes
    assert warning in " ".join(result.err.split()) if warning else "may take" not in result.err


@pytest.mark.slow
def test_a_pod_requests_the_memory_of_its_offloaded_activations(cli, tmp_path):
    overrides = [*long_job(LLAMA_8B, "full", 8, 4_000_000), "cluster=k8s", "recipes.data.train=/data/train.jsonl"]
    cli(*overrides, "dry_run=true", f"base_results_dir={tmp_path}")
    (values,) = tmp_path.glob("*/launch/**/values.yaml")
    needed_mib = int(assessed(overrides).estimate.host_gib * 1024)
    assert needed_mib > 2**20 and f"{needed_mib}Mi" in values.read_text()
