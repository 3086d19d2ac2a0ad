"""Refusals, and the overrides that they offer."""

import json
import re
import shlex

import pytest

from launcher.planning import machines
from tests.planning.jobs import ON_THE_CLUSTER, TWO_L40S, job

pytestmark = pytest.mark.slow
DRY_RUN = ["cluster=slurm", "dry_run=true", "recipes.run.name=run"]
TOO_LARGE = job("llama3_3_70b_instruct", "full", "g5.xlarge")
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
NO_OFFLOAD = "recipes.training.cpu_offload=false"


def offers(plan, overrides):
    """The alternatives' overrides, after checking that each fits as it is said to when it is pasted."""
    alternatives = plan(*overrides)["alternatives"]
    for alternative in alternatives:
        pasted = plan(*overrides, *alternative["overrides"])
        assert pasted["fits"] and pasted["peak_memory_gib"] == alternative["peak_memory_gib"], alternative
    return [" ".join(alternative["overrides"]) for alternative in alternatives]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (TOO_LARGE, ["^tuning=qlora instance_type=", "^instance_type=.* recipes.trainer.num_nodes="]),
        (
            job("llama3_1_8b_instruct", "full", "p5.48xlarge", "recipes.trainer.strategy=ddp"),
            ["^recipes.trainer.strategy=fsdp$"],
        ),
        (
            job("llama3_1_8b_instruct", "lora", "g5.xlarge", "recipes.data.max_length=131072"),
            ["^recipes.data.max_length=", "^instance_type="],
        ),
        (job("llama3_3_70b_instruct", "full", "p5.48xlarge"), ["^tuning=lora$", "^recipes.trainer.num_nodes=3$"]),
        (job("qwen3_32b", "full", "p4d.24xlarge", NO_OFFLOAD, "recipes.elastic_policy.is_elastic=true"), ["min_nodes"]),
        (
            job("qwen3_32b", "lora", "ours", "hardware.gpu_count=1", "hardware.gpu_memory_mib=24000", NO_OFFLOAD),
            ["hardware.gpu_count=null"],
        ),
        (job("qwen3_8b", "qlora", "g5.xlarge", "recipes.trainer.devices=4"), ["^recipes.trainer.devices=auto$"]),
    ],
)
def test_every_alternative_fits(plan, overrides, expected):
    assert plan(*overrides)["fits"] is False
    offered = offers(plan, overrides)
    assert all(any(re.search(pattern, offer) for offer in offered) for pattern in expected), offered


def test_this_machine_is_advised_to_use_a_cluster(plan, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(machines, "free_host_gib", lambda: 8.0)
    offered = offers(plan, ["model=qwen3_32b", ON_THE_CLUSTER])
    assert offered and all("cluster=slurm" in offer for offer in offered)


def test_a_launch_is_refused_before_anything_is_written_and_its_advice_launches(cli, tmp_path):
    refused = cli(*TOO_LARGE, *DRY_RUN)
    assert refused.status == 2 and "does not fit" in refused.err and "force=true" in refused.err
    assert not (tmp_path / "results").exists()
    advice = re.search(r"This fits \(.*?\): (.*)", refused.err)[1]
    assert cli(*TOO_LARGE, *DRY_RUN, *shlex.split(advice)).status == 0


def test_force_launches_with_a_warning(cli, tmp_path):
    forced = cli(*TOO_LARGE, *DRY_RUN, "force=true")
    assert forced.status == 0 and "warning: The job does not fit" in forced.err
    assert json.loads((tmp_path / "results/run/plan.json").read_text())["fits"] is False


def test_a_tight_fit_is_a_warning(cli, plan):
    tight = [TWO_L40S, ON_THE_CLUSTER, "recipes.trainer.strategy=ddp", "recipes.data.max_length=512"]
    launched = cli(*tight, *DRY_RUN)
    assert launched.status == 0 and "warning: A tight fit" in launched.err
    assert "recipes.trainer.strategy=fsdp" in offers(plan, tight)


def test_too_little_host_memory_is_refused(plan):
    content = plan(*job("llama3_1_8b_instruct", "full", "g6e.2xlarge", "recipes.training.cpu_offload=true"))
    assert content["peak_memory_gib"] < content["usable_memory_gib"]
    assert content["fits"] is False and "host memory" in content["problems"][0]


def test_a_group_that_does_not_divide_the_processes_is_refused(plan):
    content = plan(
        *job("qwen3_8b", "lora", "p5.48xlarge", "recipes.trainer.strategy=hsdp", "recipes.trainer.shard_size=3")
    )
    assert content["problems"] == ["recipes.trainer.shard_size: 3 does not divide the 8 processes."]


def test_a_misspelt_adapter_target_is_refused_before_the_queue(cli):
    refused = cli(*job("qwen3_8b", "lora", "p5.48xlarge", "recipes.tuning.target_modules=[q_prj]"), *DRY_RUN)
    assert refused.status == 2 and "Did you mean q_proj?" in refused.err


def test_llama_70b_on_two_l40s(plan):
    content = plan(TWO_L40S)
    assert (content["parameters"], content["trainable_parameters"]) == (70_553_706_496, 103_546_880)
    assert (content["fits"], content["tuning"], content["strategy"], content["warnings"]) == (True, "qlora", "fsdp", [])
    (ddp,) = (layout for layout in content["layouts"] if layout["strategy"] == "ddp")
    assert ddp["peak_memory_gib"] > 0.95 * content["usable_memory_gib"] and content["usable_memory_gib"] < 44.7


def test_plain_lora_on_those_cards_is_advised_to_use_qlora(plan):
    assert offers(plan, [TWO_L40S, "tuning=lora"])[0] == "tuning=qlora"


@pytest.mark.parametrize("settings", [["tuning=lora", "recipes.trainer.strategy=ddp"], ["tuning=lora"], []])
def test_the_same_from_an_awq_checkpoint(plan, model_folder, settings):
    overrides = [TWO_L40S, model_folder(name="llama-3.3-70b-instruct-awq", quantization_config=AWQ), *settings]
    content = plan(*overrides)
    assert (content["parameters"], content["trainable_parameters"]) == (70_553_706_496, 103_546_880)
    assert content["fits"] is False or content["warnings"]
    assert content["memory_gib"]["weights"] > 33  # No strategy shards them.
    assert offers(plan, overrides)[0].startswith(
        "recipes.model.name_or_path=meta-llama/Llama-3.3-70B-Instruct tuning=qlora"
    )
    advised = plan(*overrides, *content["alternatives"][0]["overrides"])
    assert (advised["strategy"], advised["devices"], advised["warnings"]) == ("fsdp", 2, [])
