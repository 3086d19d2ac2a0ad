"""Replicas as processes that share nothing but a store."""

import json
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from launcher.support.errors import EXIT_REFUSED, EXIT_STOPPED
from launcher.support.store import store_at
from launcher.training.diloco.store import DilocoStore
from launcher.training.diloco.synchronizer import Synchronizer
from tests.alignment.records import pairs
from tests.recovery.faults import PlannedFault, before, inject_faults
from tests.recovery.harness import weights_of
from tests.support.helpers import wait_until, write_jsonl
from tests.support.tiny import chats
from tests.training.harness import start

pytestmark = pytest.mark.slow
IMPATIENT = "recipes.diloco.wait_minutes=0.001"
ON_S3 = pytest.param("s3", marks=pytest.mark.integration)
AS_PLAIN = ["recipes.diloco.outer_learning_rate=1", "recipes.diloco.outer_momentum=0"]


@pytest.fixture
def store(request, tmp_path):
    on_s3 = getattr(request, "param", "folder") == "s3"
    return f"{request.getfixturevalue('bucket')}/meet" if on_s3 else str(tmp_path / "meet")


@pytest.fixture
def replica(job, store, tmp_path):
    """Starts one replica of three. A round has two of the six steps."""
    started = []

    def run(number, *overrides, processes=1, fault=None, name="replica"):
        own = {"replicas": 3, "inner_steps": 2, "replica": number}
        own["store"] = store if store.startswith("s3://") else Path(store).as_uri()
        settings = ["recipes.trainer.strategy=diloco", *(f"recipes.diloco.{key}={own[key]}" for key in own)]
        started.append(start(tmp_path / f"{name}-{number}", [*job, *settings, *overrides], processes, fault))
        return started[-1]

    yield run
    for each in started:
        each.kill()


def finish_alike(replicas):
    first, *others = runs = [each.finish().succeeded() for each in replicas]
    for other in others:
        torch.testing.assert_close(weights_of(other), weights_of(first), atol=0, rtol=0)
        assert other.column("loss") == first.column("loss")
    assert first.column("step") == list(range(1, len(first.column("step")) + 1))
    return runs


def members(store):
    files = DilocoStore(store, 3)
    return [list(found) for number in (1, 2, 3) if (found := files.members(number))]


def hold_for(expected, rank):
    """Keeps a round open until these replicas have uploaded, so that no test depends on who is how fast."""

    def wait(synchronizer):
        number = synchronizer.completed_rounds + 1
        uploaded = partial(synchronizer.store.has_uploaded, step=synchronizer.last_step(number))
        wait_until(lambda: synchronizer.store.members(number) or all(map(uploaded, expected[number])), "the others")

    before(Synchronizer, "_wait_for_uploads", wait)


@pytest.mark.parametrize("store", ["folder", ON_S3], indirect=True)
def test_three_replicas_end_with_identical_weights_and_clean_up(replica, store, undisturbed):
    first, *_ = finish_alike([replica(number) for number in range(3)])
    assert members(store) == [[0, 1, 2]] * 3
    assert first.column("tokens") == undisturbed().column("tokens")
    assert first.column("val_loss")[-1] < first.column("loss")[0] - 0.5
    assert [bool(moved) for moved in first.column("exchanged_bytes")] == [False, True] * 3
    files = DilocoStore(store, 3)
    assert [each.steps() for each in (files.shared, *files.pseudo_gradients)] == [[6], [], [], []]


@pytest.mark.parametrize("store", ["folder", ON_S3], indirect=True)
def test_a_killed_replica_is_left_out_and_rejoins_at_the_latest_round(replica, store, tmp_path):
    held = partial(hold_for, {1: [0, 1, 2], 2: [1, 2], 3: [0, 1, 2]})
    others = [replica(number, IMPATIENT, fault=held) for number in (1, 2)]
    killed = replica(0, fault=partial(inject_faults, tmp_path, [PlannedFault(0, "backward", 3)])).finish()
    assert killed.statuses == [-signal.SIGKILL]
    wait_until(lambda: DilocoStore(store, 3).members(2), "the second round")

    back, other, _ = finish_alike([replica(0), *others])

    assert members(store) == [[0, 1, 2], [1, 2], [0, 1, 2]]
    assert back.column("replicas") == [3, 3, 2, 2, 3, 3]
    assert "step 3/6" not in back.log
    assert "it went on without replica 0" in other.log


def _after_the_end(rank):
    before(
        Synchronizer,
        "finish_round",
        lambda synchronizer, _: wait_until(lambda: synchronizer.store.shared.steps() == [6], "the end"),
    )


def test_a_replica_that_is_too_late_for_every_round_gets_the_same_model(replica, store):
    prompt = [replica(n, IMPATIENT, fault=partial(hold_for, dict.fromkeys((1, 2, 3), (0, 1)))) for n in (0, 1)]
    *_, late = finish_alike([*prompt, replica(2, fault=_after_the_end)])
    assert members(store) == [[0, 1]] * 3
    assert late.column("replicas") == [2] * 6


def _after_the_clean_up(rank):
    def wait(synchronizer):
        files = synchronizer.store
        wait_until(lambda: files.shared.steps() and not files.pseudo_gradients[0].steps(), "the clean-up")

    before(Synchronizer, "_wait_for_uploads", wait)


def test_a_slow_member_of_a_round_does_not_log_that_it_was_away(replica):
    one_round = ["recipes.diloco.replicas=2", "recipes.diloco.inner_steps=6"]
    _, slow = finish_alike([replica(0, *one_round), replica(1, *one_round, fault=_after_the_clean_up)])
    assert "Round 1 of 1 is the mean of 2" in slow.log and "Rejoining" not in slow.log


def test_a_replica_that_missed_a_round_and_is_silent_costs_no_more_waiting(replica, store, tmp_path):
    two = "recipes.diloco.replicas=2"
    stop = partial(inject_faults, tmp_path, [PlannedFault(0, "row", 2, signal.SIGTERM)])
    assert replica(0, two, IMPATIENT, fault=stop).finish().statuses == [EXIT_STOPPED]
    replica(0, two, "recipes.diloco.wait_minutes=1000").finish().succeeded()
    assert members(store) == [[0]] * 3


def test_a_restarted_member_logs_that_it_rejoins_and_not_the_round_again(replica, tmp_path):
    alone = "recipes.diloco.replicas=1"
    stop = partial(inject_faults, tmp_path, [PlannedFault(0, "row", 2, signal.SIGTERM)])
    assert replica(0, alone, fault=stop).finish().statuses == [EXIT_STOPPED]
    log = replica(0, alone).finish().succeeded().log
    assert "Rejoining after round 1 of 3" in log
    assert "Round 1 of 3" not in log.partition("Continuing from the checkpoint")[2]


def test_a_stop_while_waiting_and_a_return_on_another_parallelism_change_nothing(replica, store, tmp_path):
    two = ["recipes.diloco.replicas=2", "recipes.diloco.inner_steps=3"]
    waiting = replica(0, *two)
    wait_until(lambda: DilocoStore(store, 2).has_uploaded(0, 3), "its upload")
    waiting.workers[0].terminate()
    assert waiting.finish().statuses == [EXIT_STOPPED]
    sharded = "recipes.training.cpu_offload=true"
    back, _ = finish_alike([replica(0, *two, sharded, processes=2), replica(1, *two, processes=2)])

    elsewhere = [*two, f"recipes.diloco.store={tmp_path / 'other'}"]
    reference, _ = finish_alike([replica(number, *elsewhere, name="undisturbed") for number in (0, 1)])
    back.assert_same_as(reference)


@pytest.mark.parametrize("tuning", ["lora", pytest.param("full", marks=pytest.mark.full)])
def test_one_replica_with_rate_1_and_no_momentum_is_plain_training(replica, undisturbed, tuning):
    run = replica(0, "recipes.diloco.replicas=1", *AS_PLAIN, f"tuning={tuning}").finish()
    run.assert_same_as(undisturbed(f"tuning={tuning}"))
    torch.testing.assert_close(weights_of(run), weights_of(undisturbed(f"tuning={tuning}")), atol=1e-4, rtol=0)


@pytest.mark.full
def test_a_replica_can_use_context_parallelism(replica, undisturbed):
    settings = ["recipes.diloco.replicas=1", *AS_PLAIN, "tuning=lora", "recipes.trainer.context_parallel=2"]
    run = replica(0, *settings, processes=2).finish()
    run.assert_same_as(undisturbed("tuning=lora"))
    assert "context parallelism over 2 ranks" in run.log


def _keep_weights(folder, rank):
    def keep(synchronizer, _):
        weights = {name: weight.detach().clone() for name, weight in synchronizer.outer_optimizer._parameters.items()}
        torch.save(weights, folder / f"inner-{synchronizer.completed_rounds}-{synchronizer.replica}.pt")

    before(Synchronizer, "finish_round", keep)


def test_the_outer_steps_are_torchs_nesterov_sgd_on_the_mean_pseudo_gradient(replica, tiny_model, tmp_path):
    settings, keep = ["recipes.diloco.replicas=2", "tuning=full"], partial(_keep_weights, tmp_path)
    run, _ = finish_alike([replica(number, *settings, fault=keep) for number in (0, 1)])
    shared = load_file(tiny_model / "model.safetensors")
    outer = torch.optim.SGD(shared.values(), lr=0.7, momentum=0.9, nesterov=True)
    for number in range(3):
        first, second = (torch.load(tmp_path / f"inner-{number}-{each}.pt") for each in (0, 1))
        assert not torch.equal(first["lm_head.weight"], second["lm_head.weight"])
        for name, weight in shared.items():
            weight.grad = weight - (first[name] + second[name]) / 2
        outer.step()
    torch.testing.assert_close(weights_of(run), shared, atol=1e-5, rtol=0)


def test_a_damaged_pseudo_gradient_is_left_out(replica, store):
    two = ["recipes.diloco.replicas=2", "recipes.diloco.inner_steps=6"]
    first = replica(0, *two)
    wait_until(lambda: DilocoStore(store, 2).has_uploaded(0, 6), "its upload")
    (file,) = Path(store, "replica-0/step-6").glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-4] + b"\x7f" * 4)
    finish_alike([first, replica(1, *two)])
    assert members(store) == [[1]]


def test_dpo_has_a_reference_for_every_pair_of_a_later_epoch(replica, tmp_path):
    dpo = ["technique=dpo", f"recipes.data.train={write_jsonl(tmp_path / 'pairs.jsonl', pairs(20))}"]
    run, _ = finish_alike([replica(number, *dpo, "recipes.diloco.replicas=2") for number in (0, 1)])
    assert None not in run.column("loss")


@pytest.mark.parametrize(
    "store", ["folder", pytest.param("s3", marks=[pytest.mark.full, pytest.mark.integration])], indirect=True
)
def test_leftovers_of_another_run_are_refused_and_left_as_they_are(replica, store, tmp_path):
    alone = ["recipes.diloco.replicas=1", "recipes.training.max_steps=2"]
    replica(0, *alone).finish().succeeded()
    other_data = f"recipes.data.train={write_jsonl(tmp_path / 'other.jsonl', chats(28, seed=1))}"
    refused = replica(0, *alone, other_data, name="second").finish()
    assert refused.statuses == [EXIT_REFUSED]
    assert "leftovers of another run (data fingerprint was" in refused.log
    assert DilocoStore(store, 1).shared.steps() == [2]


@pytest.mark.parametrize("store", ["folder", ON_S3], indirect=True)
def test_the_first_decision_stands(store):
    first, second = DilocoStore(store, 3), DilocoStore(store, 3)
    assert first.decide(1, {0: {"file": 1}}) == second.decide(1, {1: {"file": 2}}) == {0: {"file": 1}}
    assert json.loads(store_at(store).read("rounds/1.json"))["format_version"] == 1
