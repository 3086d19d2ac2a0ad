"""Ranks that divide each micro-batch's tokens give the run of one process."""

import signal
from functools import cache, partial

import pytest
import torch

from launcher.support.errors import EXIT_REFUSED, EXIT_STOPPED
from launcher.training.distributed.context_parallel import ContextParallelGroup
from launcher.training.model.context_parallel import UlyssesAttention
from launcher.training.model_runner import ModelRunner
from tests.support.helpers import write_jsonl
from tests.support.tiny import chats, save_tiny_model
from tests.training import faults
from tests.training.architectures import NAMES, save_architecture
from tests.training.harness import train
from tests.training.marks import full

pytestmark = pytest.mark.slow
CHECKPOINTING = "recipes.training.activation_checkpointing=true"
SELF_CHECK = "recipes.training.self_check=true"
REFUSED = ("nemotron_h", "qwen3_5", "unknown")
SUPPORTED = [*(name for name in NAMES if name not in REFUSED), "ministral3"]


def parallelism(degree, strategy):
    shard_size = ["recipes.trainer.shard_size=2"] if strategy == "hsdp" else []
    return [f"recipes.trainer.context_parallel={degree}", f"recipes.trainer.strategy={strategy}", *shard_size]


def assert_divided(run, reference, degree):
    run.assert_same_as(reference)
    assert f"context parallelism over {degree} ranks" in run.log
    if outcome := run.outputs.read_state().self_check:
        assert (outcome["passed"], outcome["disabled"]) == (True, []), run.log


@pytest.fixture(scope="module")
def short_job(tmp_path_factory):
    """Overrides for three steps with this architecture. Every chat has the same system prompt, which is shared."""
    system = {"role": "system", "content": "Add up the numbers."}
    records = [{"messages": [system, *each["messages"]]} for each in chats(12)]
    data = write_jsonl(tmp_path_factory.mktemp("shared") / "chats.jsonl", records)
    folder_of = cache(lambda name: save_architecture(name, tmp_path_factory.mktemp(name)))
    settings = [f"recipes.data.train={data}", "recipes.training.max_steps=3", "recipes.training.micro_batch_tokens=400"]
    return lambda name: [*settings, f"recipes.model.name_or_path={folder_of(name)}"]


def record_lengths(path, rank):
    """Note each micro-batch's length, and how many of its tokens attention gets from this rank's layers."""
    attend = UlyssesAttention.__call__

    def recording(self, layer, query, *arguments, **options):
        with path.open("a") as file:
            print(self._shard.total_tokens, query.shape[2], file=file)
        return attend(self, layer, query, *arguments, **options)

    UlyssesAttention.__call__ = recording


SAMPLE = [("llama4", 4, "fsdp")]
GRID = [(name, degree, strategy) for name in SUPPORTED for degree in (2, 4) for strategy in ("ddp", "fsdp")]


@pytest.mark.parametrize(("name", "degree", "strategy"), [case if case in SAMPLE else full(*case) for case in GRID])
def test_each_architecture(job, short_job, undisturbed, tmp_path, name, degree, strategy):
    settings = [*short_job(name), "tuning=full"]
    overrides = [*job, *settings, *parallelism(degree, strategy), *([CHECKPOINTING] if strategy == "fsdp" else [])]
    run = train(tmp_path / "run", overrides, degree, partial(record_lengths, tmp_path / "lengths"))
    assert_divided(run, undisturbed(*settings), degree)
    lengths = [tuple(map(int, line.split())) for line in (tmp_path / "lengths").read_text().splitlines()]
    assert all(0 <= own * degree - total < degree for total, own in lengths)
    assert any(total % degree for total, _ in lengths), "no length needed padding"


@pytest.mark.parametrize(
    ("degree", "strategy", "processes", "tuning", "extra"),
    [
        full(2, "hsdp", 4, "qlora", []),
        full(4, "hsdp", 4, "lora", []),
        full(2, "ddp", 4, "dora", []),
        full(2, "fsdp", 4, "full", ["recipes.training.cpu_offload=true"]),
        full(2, "fsdp", 4, "lora", ["recipes.training.global_batch_size=1", "recipes.training.max_steps=3"]),
        full(2, "ddp", 2, "lora", ["recipes.tuning.target_modules=[q_proj,lm_head]"]),
        full(2, "ddp", 2, "lora", ["recipes.tuning.target_modules=[down_proj]", CHECKPOINTING]),
        full(2, "fsdp", 2, "full", ["recipes.training.disabled_optimizations=[chunked_loss]"]),
        full(
            2,
            "fsdp",
            2,
            "full",
            ["recipes.training.tiled_mlp=true", "recipes.training.activation_offload=true", CHECKPOINTING],
        ),
    ],
)
def test_with_data_parallelism_and_other_options(
    job, undisturbed, tmp_path, degree, strategy, processes, tuning, extra
):
    settings = [f"tuning={tuning}", *extra]
    run = train(tmp_path / "run", [*job, *settings, *parallelism(degree, strategy), SELF_CHECK], processes)
    assert_divided(run, undisturbed(*settings), degree)


@pytest.mark.parametrize(
    ("model_type", "heads", "kv_heads", "degree"),
    [("gpt_oss", 9, 3, 2), full("qwen2", 6, 2, 4), full("llama", 4, 1, 3)],
)
def test_heads_that_the_degree_does_not_divide(job, undisturbed, tmp_path, model_type, heads, kv_heads, degree):
    sizes = {"hidden_size": 8 * heads, "head_dim": 8, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2} if model_type == "gpt_oss" else {}
    model = save_tiny_model(tmp_path / "model", model_type, **sizes, **experts)
    settings = [f"recipes.model.name_or_path={model}", "tuning=full", "recipes.training.max_steps=2"]
    run = train(tmp_path / "run", [*job, *settings, *parallelism(degree, "ddp")], degree)
    assert_divided(run, undisturbed(*settings), degree)


@pytest.mark.full
@pytest.mark.parametrize("tuning", ["full", "lora"])
def test_examples_with_fewer_tokens_or_labels_than_ranks(job, undisturbed, tmp_path, tuning):
    rows = [{"input_ids": list(range(10, 10 + length))} for length in (2, 3, 4, 6)]
    data = f"recipes.data.train={write_jsonl(tmp_path / 'short.jsonl', rows)}"
    settings = [data, f"tuning={tuning}", "recipes.training.global_batch_size=1", "recipes.training.epochs=1"]
    run = train(tmp_path / "run", [*job, *settings, *parallelism(4, "fsdp")], 4)
    assert_divided(run, undisturbed(*settings), 4)


@pytest.mark.full
@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_the_load_balancing_loss_is_over_all_ranks_tokens(job, short_job, undisturbed, tmp_path, name):
    settings = [*short_job(name), "tuning=full", "recipes.training.router_aux_loss=true"]
    run = train(tmp_path / "run", [*job, *settings, *parallelism(2, "fsdp")], 2)
    assert_divided(run, undisturbed(*settings), 2)


@pytest.mark.parametrize(
    ("before", "after"), [((2, "fsdp"), (1, "ddp")), full((1, "ddp"), (4, "fsdp")), full((4, "fsdp"), (2, "fsdp"))]
)
def test_a_checkpoint_resumes_with_another_degree(job, undisturbed, tmp_path, before, after):
    stop = partial(faults.send_signal, 0, 3, signal.SIGTERM)
    stopped = train(tmp_path / "run", [*job, "tuning=full", *parallelism(*before)], before[0], stop)
    assert stopped.statuses == [EXIT_STOPPED] * before[0], stopped.log
    run = train(tmp_path / "run", [*job, "tuning=full", *parallelism(*after)], after[0])
    run.assert_same_as(undisturbed("tuning=full"))
    assert "Continuing from the checkpoint of step 2" in run.log


def fail_around_each_collective(victim, rank):
    """In step 2, run out of memory before the group's first collective, then after it, then before its second..."""
    running_together = ContextParallelGroup.running_together
    use_less_memory = ModelRunner._reduce_memory_use
    send = ContextParallelGroup._send
    failed = set()

    def fail_once(self):
        self.count += 1
        if rank == victim and faults._now["step"] == 2 and self.count not in failed:
            failed.add(self.count)
            raise torch.OutOfMemoryError("CUDA out of memory (injected)")

    def failing(self, *arguments, **options):
        fail_once(self)
        send(self, *arguments, **options)
        fail_once(self)

    def counting(self):
        self.count = 0
        return running_together(self)

    def with_the_same_limits(self, *arguments):
        limits = self.state_dict()
        use_less_memory(self, *arguments)
        self.load_state_dict(limits)

    faults._track_steps()
    ContextParallelGroup._send = failing
    ContextParallelGroup.running_together = counting
    ModelRunner._reduce_memory_use = with_the_same_limits


@pytest.mark.oldest_torch
def test_one_rank_runs_out_of_memory_in_the_backward_pass(job, undisturbed, tmp_path):
    fault = partial(faults.run_out_of_memory, 1, 2, 150, True, False)
    run = train(tmp_path / "run", [*job, "tuning=full", *parallelism(2, "fsdp"), SELF_CHECK], 2, fault)
    assert_divided(run, undisturbed("tuning=full"), 2)
    assert "Out of memory" in run.log


@pytest.mark.full
@pytest.mark.parametrize(("strategy", "processes"), [("fsdp", 2), ("fsdp", 4), ("hsdp", 4), ("ddp", 4)])
def test_one_rank_runs_out_of_memory_at_any_point(job, undisturbed, tmp_path, strategy, processes):
    settings = ["tuning=full", "recipes.training.micro_batch_tokens=1000", "recipes.training.max_steps=3"]
    overrides = [*job, *settings, *parallelism(2, strategy), CHECKPOINTING]
    run = train(tmp_path / "run", overrides, processes, partial(fail_around_each_collective, 1))
    assert_divided(run, undisturbed(*settings), 2)
    # Two layers have four all-to-alls in each of three passes, and the LM head has three collectives.
    assert run.log.count("Out of memory") == 2 * (2 * 4 * 3 + 3)


@pytest.mark.full
def test_compiled_blocks(job, undisturbed, tmp_path):
    settings = ["tuning=full", "recipes.training.compile=true", *parallelism(2, "fsdp"), CHECKPOINTING]
    assert_divided(train(tmp_path / "run", [*job, *settings], 2), undisturbed("tuning=full"), 2)


@pytest.mark.full
def test_bfloat16_is_the_same_to_rounding(job, undisturbed, tmp_path):
    settings = ["tuning=full", "recipes.model.dtype=bfloat16", *parallelism(2, "fsdp"), SELF_CHECK]
    run = train(tmp_path / "run", [*job, *settings], 2).succeeded()
    assert run.column("loss") == pytest.approx(undisturbed("tuning=full").column("loss"), abs=0.05)
    assert run.outputs.read_state().self_check["passed"]


@pytest.mark.full
def test_an_example_that_does_not_fit_ends_the_job_on_all_ranks(job, tmp_path):
    fault = partial(faults.run_out_of_memory, 1, 2, 10, True, False)
    run = train(tmp_path / "run", [*job, *parallelism(2, "fsdp")], 2, fault)
    assert run.statuses == [1, 1] and "does not fit in memory" in run.outputs.failure()["message"]


def plant_in_attention(raises, rank):
    to_own_tokens = UlyssesAttention._to_own_tokens

    def faulty(self, values):
        if raises:
            raise RuntimeError("a planted fault")
        return to_own_tokens(self, values).flip(1)

    if rank == 1:
        UlyssesAttention._to_own_tokens = faulty


@pytest.mark.parametrize(("strategy", "raises"), [("ddp", False), full("fsdp", False), full("fsdp", True)])
def test_the_self_check_turns_it_off_if_it_is_wrong(job, undisturbed, tmp_path, strategy, raises):
    overrides = [*job, "tuning=full", *parallelism(2, strategy), SELF_CHECK]
    run = train(tmp_path / "run", overrides, 2, partial(plant_in_attention, raises))
    run.assert_same_as(undisturbed("tuning=full"))
    assert run.outputs.read_state().self_check["disabled"] == ["context_parallel"]


@pytest.mark.full
@pytest.mark.parametrize("name", REFUSED)
def test_a_job_that_was_forced_to_start_refuses_an_architecture_itself(job, short_job, tmp_path, name):
    run = train(tmp_path / "run", [*job, *short_job(name), *parallelism(2, "ddp")], 2)
    assert run.statuses == [EXIT_REFUSED] * 2
    assert "context_parallel=2 cannot be used" in run.outputs.failure()["message"]
