"""Workers die under an agent, with checkpoints off unless a test is about them."""

import random
import signal
import threading
from functools import partial

import pytest
import torch

from launcher.support.errors import EXIT_STOPPED
from launcher.training.fault_tolerance.process_groups import Broken, ProcessGroups
from tests.alignment.records import pairs, questions
from tests.alignment.support import mine
from tests.recovery.faults import HARMLESS, IN_A_STEP, STUCK, PlannedFault, inject_faults
from tests.recovery.harness import CheckpointlessJob, weights_of
from tests.support.helpers import write_jsonl
from tests.training import faults, overlap, planted
from tests.training.harness import train
from tests.training.marks import full, oldest_torch

pytestmark = pytest.mark.slow
DDP, HSDP = ["recipes.trainer.strategy=ddp"], ["recipes.trainer.strategy=hsdp", "recipes.trainer.shard_size=2"]
PARALLELISMS = {"ddp": (DDP, 3), "hsdp": (HSDP, 4)}
STEPS = 6


def with_small_buckets(fault, rank):
    """A worker can then die with some all-reduces of its last backward pass under way."""
    overlap.small_buckets(rank)
    fault(rank)


@pytest.fixture
def survive(job, undisturbed, tmp_path):
    """Runs the job with these faults, and compares it with the undisturbed run."""

    def run(planned, parallelism=DDP, processes=2, extra=(), settings=(), nodes=1):
        fault = partial(with_small_buckets, partial(inject_faults, tmp_path, planned))
        running = CheckpointlessJob(
            tmp_path / "run", [*job, *extra, *parallelism, *settings], processes // nodes, nodes, fault
        )
        trained, reference = running.finish(), undisturbed(*extra)
        trained.assert_same_as(reference)
        assert len(list(tmp_path.glob("fault-*"))) == len(planned)
        torch.testing.assert_close(weights_of(trained), weights_of(reference), atol=2e-3, rtol=0)
        return running.replaced, trained.log

    return run


@pytest.mark.parametrize(
    ("parallelism", "tuning", "seed"),
    [
        ("ddp", "lora", 0),
        full("ddp", "full", 1),
        full("hsdp", "lora", 2),
        oldest_torch("hsdp", "full", 3),
        *(
            full(parallelism, tuning, seed)
            for parallelism in PARALLELISMS
            for tuning in ("lora", "full", "qlora")
            for seed in range(4, 9)
        ),
    ],
)
def test_two_kills_at_seeded_moments_one_of_them_of_rank_0(survive, parallelism, tuning, seed):
    overrides, processes = PARALLELISMS[parallelism]
    chance = random.Random(seed)
    victims = chance.sample([0, chance.randrange(1, processes)], 2)
    steps = chance.sample(range(1, STEPS + 1), 2)
    planned = [PlannedFault(rank, chance.choice(IN_A_STEP), step) for rank, step in zip(victims, steps, strict=True)]

    replaced, log = survive(planned, overrides, processes, [f"tuning={tuning}"])

    assert replaced == dict.fromkeys(victims, 1)
    assert log.count("with no checkpoint read") == 2
    assert "Continuing from the checkpoint" not in log
    assert all(log.count(f"step {step}/") <= 1 for step in range(1, STEPS + 1))


@pytest.mark.full
@pytest.mark.parametrize(("parallelism", "degree", "processes"), [(DDP, 2, 2), (DDP, 2, 4), (HSDP, 2, 4), (HSDP, 4, 4)])
def test_kills_among_ranks_that_divide_the_tokens(survive, parallelism, degree, processes):
    planned = [PlannedFault(1, "forward", 2), PlannedFault(0, "backward", 4)]
    divided = [*parallelism, f"recipes.trainer.context_parallel={degree}"]
    replaced, log = survive(planned, divided, processes, ["tuning=full"])
    assert replaced == {0: 1, 1: 1}
    assert log.count("with no checkpoint read") == 2 and "context parallelism over" in log


def test_a_collective_that_misses_the_abort_does_not_hold_its_worker():
    groups, released = ProcessGroups(port=0), threading.Event()
    assert groups.call_until_broken(lambda: "its result") == "its result"
    with pytest.raises(Broken):
        groups.call_until_broken(lambda: (groups.abort(), released.wait(60)))
    released.set()


@pytest.mark.parametrize("parallelism", ["hsdp", full("ddp")])
def test_a_death_in_mid_update_with_survivors_on_both_sides_of_it(survive, parallelism):
    """Under HSDP, the only survivor with rank 1's part of the model is the one that has not made the update."""
    overrides, processes = PARALLELISMS[parallelism]
    planned = [PlannedFault(1, "update", 3, together=True), PlannedFault(processes - 1, "behind", 3, together=True)]
    planned.append(PlannedFault(0, "update_done", 3, HARMLESS, together=True))
    replaced, log = survive(planned, overrides, processes, ["tuning=full"])
    assert replaced == {1: 1}
    assert "after step 3, with no checkpoint read" in log


@pytest.mark.parametrize(("parallelism", "rank"), [("ddp", 0), full("hsdp", 3)])
def test_a_frozen_worker_is_found_and_replaced(survive, caplog, parallelism, rank):
    planned = [PlannedFault(rank, "backward", 2, signal.SIGSTOP)]
    replaced, _ = survive(planned, *PARALLELISMS[parallelism], settings=["recipes.checkpointless.hang_seconds=10"])
    assert replaced == {rank: 1}
    assert f"Rank {rank} sent no heartbeat for 10 seconds" in caplog.text


@pytest.mark.full
def test_a_worker_that_sends_heartbeats_but_is_stuck_is_replaced_and_not_those_that_wait_for_it(survive, caplog):
    timeouts = ["recipes.checkpointless.hang_seconds=10", "recipes.trainer.timeout_minutes=0.5"]
    replaced, _ = survive([PlannedFault(2, "forward", 2, STUCK)], HSDP, 4, settings=timeouts)
    assert replaced == {2: 1}
    assert "Rank 2 is stuck" in caplog.text


def test_deaths_before_during_and_after_the_training_and_in_a_recovery(survive):
    planned = [
        PlannedFault(2, "load"),
        PlannedFault(1, "sum", 2),
        PlannedFault(0, "copy"),
        PlannedFault(2, "close"),
        PlannedFault(0, "model"),
    ]
    replaced, _ = survive(planned, DDP, 3)
    assert replaced == {0: 2, 1: 1, 2: 2}


@pytest.mark.full
def test_a_death_while_the_groups_form(survive):
    assert survive([PlannedFault(1, "forming")], HSDP, 4, settings=["recipes.checkpointless.hang_seconds=10"])[0] == {
        1: 1
    }


@pytest.mark.parametrize("parallelism", ["ddp", full("hsdp")])
def test_a_death_while_a_communicator_is_created(survive, parallelism):
    assert survive([PlannedFault(1, "communicator")], *PARALLELISMS[parallelism])[0] == {1: 1}


def test_a_worker_that_nccl_leaves_waiting_for_a_dead_peer_starts_again(survive):
    planned = [
        PlannedFault(0, "communicator", number=STUCK, together=True),
        PlannedFault(1, "communicator", together=True),
    ]
    replaced, log = survive(planned, settings=["recipes.checkpointless.hang_seconds=6"])
    assert replaced == {0: 1, 1: 1}
    assert "This worker is stuck, and starts again" in log


def test_a_whole_replica_dies_on_the_other_node_while_a_checkpoint_is_written(survive):
    planned = [PlannedFault(1, "save"), *(PlannedFault(rank, "row", 4, together=True) for rank in (2, 3))]
    replaced, log = survive(planned, HSDP, 4, settings=["recipes.exp_manager.save_steps=1"], nodes=2)
    assert replaced == {1: 1, 2: 1, 3: 1}
    assert "Continuing from the checkpoint" not in log


@pytest.mark.parametrize("save_steps", [2, full(0)])
def test_with_no_surviving_replica_it_falls_back_and_says_so(survive, save_steps):
    planned = [PlannedFault(rank, "row", 5, together=True) for rank in (1, 3)]
    _, log = survive(planned, HSDP, 4, settings=[f"recipes.exp_manager.save_steps={save_steps}"])
    assert "No replica survived: falling back to the last checkpoint" in log
    assert ("Continuing from the checkpoint of step" in log) == bool(save_steps)


def test_dpo_keeps_its_reference(survive, tmp_path):
    dpo = ["technique=dpo", f"recipes.data.train={write_jsonl(tmp_path / 'pairs.jsonl', pairs(20))}"]
    assert survive([PlannedFault(0, "backward", 3)], extra=dpo)[0] == {0: 1}


@pytest.mark.parametrize("parallelism", ["hsdp", full("ddp")])
def test_rl_keeps_its_reference_through_a_death_in_mid_generation(survive, tmp_path, parallelism):
    settings = ["technique=rlvr", f"recipes.data.train={write_jsonl(tmp_path / 'prompts.jsonl', questions(12))}"]
    own = (f"rewards=[{mine('letters')}]", "beta=0.1", "max_new_tokens=6", "group_size=4", "gather=blocks")
    settings += [f"recipes.technique.{setting}" for setting in own]
    settings += ["recipes.training.max_steps=3", "recipes.training.learning_rate=2e-3"]
    assert survive([PlannedFault(1, "generation", 2)], *PARALLELISMS[parallelism], extra=settings)[0] == {1: 1}


@pytest.mark.parametrize("moment", ["sum", full("backward")])
def test_rl_keeps_the_completions_that_earlier_weights_sampled(survive, tmp_path, moment):
    settings = ["technique=rlvr", f"recipes.data.train={write_jsonl(tmp_path / 'prompts.jsonl', questions(12))}"]
    own = (f"rewards=[{mine('letters')}]", "max_staleness=1", "max_new_tokens=6", "group_size=4")
    settings += [f"recipes.technique.{setting}" for setting in own]
    settings += ["recipes.training.max_steps=4", "recipes.training.learning_rate=2e-3"]
    assert survive([PlannedFault(0, moment, 3)], extra=settings)[0] == {0: 1}


@pytest.mark.parametrize("victim", [0, full(1)])
def test_rl_counts_steps_with_no_reward_alike_after_a_recovery(job, tmp_path, victim):
    """The replacement has missed step 1, and the survivor has counted step 2 before it is redone."""
    (tmp_path / "reward.py").write_text("def nothing(completions, **_):\n    return [None] * len(completions)\n")
    settings = ["technique=rlvr", f"recipes.data.train={write_jsonl(tmp_path / 'prompts.jsonl', questions(12))}"]
    own = (f"rewards=[{tmp_path / 'reward.py'}:nothing]", "max_new_tokens=2", "group_size=2")
    settings += [*(f"recipes.technique.{setting}" for setting in own), "recipes.training.max_steps=5"]
    settings.append("recipes.data.val_fraction=0")
    fault = partial(inject_faults, tmp_path, [PlannedFault(victim, "sum", 2)])
    running = CheckpointlessJob(tmp_path / "run", [*job, *DDP, *settings], 2, fault=fault)
    run = running.finish()
    assert (run.column("step"), running.replaced) == ([1, 2], {victim: 1})
    assert run.log.count("No completion got a reward in 3 step(s) in a row") == 2


def _out_of_memory_then_killed(marks, rank):
    if not (marks / "fault-0").exists():
        faults.run_out_of_memory(1, 1, 100, False, False, rank)
    inject_faults(marks, [PlannedFault(1, "sum", 3)], rank)


def test_the_replacement_keeps_the_micro_batch_size_that_running_out_of_memory_left(job, undisturbed, tmp_path):
    run = CheckpointlessJob(
        tmp_path / "run", [*job, *DDP], 2, fault=partial(_out_of_memory_then_killed, tmp_path)
    ).finish()
    run.assert_same_as(undisturbed())
    assert run.log.index("Out of memory") < run.log.index("Recovered")


def test_eight_bit_moments_are_handed_over_as_they_are(job, tmp_path):
    settings = [*job, *DDP, "tuning=full", "recipes.training.optimizer=adamw_8bit"]
    running = CheckpointlessJob(
        tmp_path / "run", settings, 2, fault=partial(inject_faults, tmp_path, [PlannedFault(0, "update", 3)])
    )
    assert running.finish().succeeded().column("loss") == train(tmp_path / "plain", settings, 2).column("loss")


def test_a_real_error_ends_every_node_and_nobody_is_replaced(job, tmp_path):
    running = CheckpointlessJob(tmp_path / "run", [*job, *DDP], 1, nodes=2, fault=partial(faults.raise_error, 1, 2))
    run = running.finish()
    assert (run.statuses, running.replaced) == ([1, 1], {})
    assert run.outputs.failure()["error"] == "ZeroDivisionError"


def test_a_node_gives_up_after_max_recoveries(job, tmp_path):
    fault = partial(inject_faults, tmp_path, [PlannedFault(1, "sum", 1), PlannedFault(1, "sum", 2)])
    run = CheckpointlessJob(
        tmp_path / "run", [*job, *DDP, "recipes.checkpointless.max_recoveries=1"], 2, fault=fault
    ).finish()
    assert run.statuses == [1]
    assert "max_recoveries" in run.outputs.failure()["message"]


def test_a_stop_signal_after_a_recovery_saves_and_any_parallelism_continues(job, undisturbed, tmp_path):
    fault = partial(inject_faults, tmp_path, [PlannedFault(0, "sum", 2), PlannedFault(1, "row", 4, signal.SIGTERM)])
    stopped = CheckpointlessJob(tmp_path / "run", [*job, *DDP], 2, fault=fault).finish()
    assert (stopped.statuses, stopped.outputs.read_state().state) == ([EXIT_STOPPED], "stopped")
    continued = train(tmp_path / "run", job)
    continued.assert_same_as(undisturbed())
    assert "Continuing from the checkpoint of step 4" in continued.log


def with_a_wrong_gradient(then, rank):
    planted.wrong_adapter_gradient(setattr)
    then(rank)


def test_a_survivor_and_a_replacement_run_the_same_self_check(job, undisturbed, tmp_path):
    fault = partial(with_a_wrong_gradient, partial(inject_faults, tmp_path, [PlannedFault(1, "load")]))
    overrides = [*job, "tuning=lora", *DDP, "recipes.training.self_check=true"]
    trained = CheckpointlessJob(tmp_path / "run", overrides, 2, fault=fault).finish()
    trained.assert_same_as(undisturbed("tuning=lora"))
    assert trained.log.count("Training goes on without lora_layers,") == 2
