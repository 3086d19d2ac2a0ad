"""Whole jobs: any parallelism, a stop, a lack of memory or a dead worker leaves the result as it is."""

import signal
from functools import partial

import pytest
import torch

from launcher.api.reporting import _summarize
from launcher.runs.report.charts import draw_charts
from launcher.support.errors import EXIT_STOPPED
from launcher.training.model.wrapper import ModelWrapper
from tests.alignment import real_vllm
from tests.recovery.faults import IN_A_STEP, PlannedFault, inject_faults
from tests.recovery.harness import CheckpointlessJob, weights_of
from tests.support import tiny
from tests.training import faults
from tests.training.harness import start, train
from tests.training.marks import full

pytestmark = pytest.mark.slow
DDP = ("recipes.trainer.strategy=ddp",)
FSDP = ("recipes.trainer.strategy=fsdp",)
HSDP = ("recipes.trainer.strategy=hsdp", "recipes.trainer.shard_size=2")
OFFLOAD = (*FSDP, "recipes.training.cpu_offload=true", "recipes.training.activation_checkpointing=true")
CONTEXT = (*FSDP, "recipes.trainer.context_parallel=2")
LONG_CONTEXT = (
    *DDP,
    "recipes.trainer.context_parallel=2",
    *(f"recipes.training.{key}=true" for key in ("tiled_mlp", "activation_offload", "activation_checkpointing")),
)
FULL = ("tuning=full",)
IN_4_BITS = ("recipes.technique.teacher_load_in_4bit=true",)
TRAINED_HEAD = ("recipes.tuning.target_modules=[all-linear,lm_head]", "recipes.tuning.modules_to_save=[norm]")


def assert_same_run(trained, reference):
    trained.assert_same_as(reference)
    assert any(reference.column("val_kl"))
    for name in ("kl", "val_kl", "sft_loss", "completion_tokens"):
        assert trained.column(name) == pytest.approx(reference.column(name), abs=1e-4)


@pytest.mark.parametrize("name", ["distill", full("on_policy")])
def test_the_student_comes_closer_to_the_teacher(alone, name):
    run = alone(name, *FULL, "recipes.technique.cross_entropy_weight=0", "recipes.training.epochs=12")
    assert run.column("val_kl")[-1] < 0.7 * run.outputs.read_state().initial_validation["val_kl"]


def test_a_weight_of_zero_only_measures_and_a_weight_holds_the_model_back(alone):
    measured, plain = alone("guard", "recipes.technique.kl_weight=0"), alone("sft")
    assert measured.column("loss") == plain.column("loss")
    assert measured.column("val_loss") == pytest.approx(plain.column("val_loss"), abs=1e-5)
    assert set(plain.column("val_kl")) == {None}
    assert measured.outputs.read_state().initial_validation["val_kl"] == 0
    assert 0 < alone("guard", "recipes.technique.kl_weight=20").column("val_kl")[-1] < measured.column("val_kl")[-1] / 2
    charts = draw_charts([_summarize(measured.folder)], [])
    assert [(chart.metric, chart.is_main) for chart in charts[:2]] == [("loss", True), ("val_kl", True)]


@pytest.mark.parametrize(
    ("name", "tuning", "parallelism", "processes"),
    [
        ("distill", (), CONTEXT, 2),
        ("on_policy", (), FSDP, 2),
        full("guard", TRAINED_HEAD, CONTEXT, 2),
        full("distill", FULL, HSDP, 4),
        full("distill", (), LONG_CONTEXT, 4),
        full("distill", ("tuning=qlora", *IN_4_BITS), FSDP, 3),
        full("distill", ("tuning=dora",), OFFLOAD, 2),
        full("on_policy", FULL, DDP, 3),
        full("on_policy", (), CONTEXT, 2),
        full("guard", FULL, FSDP, 2),
        full("guard", ("tuning=qlora",), OFFLOAD, 2),
        full("guard_on_text", (), DDP, 3),
        full("guard_on_text", TRAINED_HEAD, HSDP, 4),
        full("guard_on_text", FULL, LONG_CONTEXT, 2),
    ],
)
def test_any_parallelism_gives_the_same_run(jobs, alone, tmp_path, name, tuning, parallelism, processes):
    assert_same_run(train(tmp_path / "run", [*jobs[name], *tuning, *parallelism], processes), alone(name, *tuning))


@pytest.mark.parametrize(("name", "tuning"), [("guard", ()), full("guard_on_text", FULL), full("on_policy", ())])
def test_a_stopped_run_resumes_on_other_ranks_with_the_same_reference(jobs, alone, tmp_path, name, tuning):
    job = [*jobs[name], *tuning]
    stopped = train(tmp_path / "run", job, fault=partial(faults.send_signal, 0, 3, signal.SIGTERM))
    assert stopped.statuses == [EXIT_STOPPED]
    resumed = train(tmp_path / "run", [*job, *FSDP], 2)
    assert "Continuing from the checkpoint" in resumed.log
    assert_same_run(resumed, alone(name, *tuning))


def run_out_of_memory_once(in_reference, rank):
    """In step 2, the rank with a micro-batch of several examples fails halfway through one of the two models."""
    forward = ModelWrapper.forward
    failed = []

    def fail(*_):
        failed.append(True)
        raise torch.OutOfMemoryError("CUDA out of memory (injected)")

    def failing(self, batch, loss_function):
        is_due = rank == 0 and faults._now["step"] == 2 and batch.examples and not failed
        if not is_due or torch.is_grad_enabled() == in_reference:
            return forward(self, batch, loss_function)
        with self.network.model.layers[1].mlp.register_forward_hook(fail):
            return forward(self, batch, loss_function)

    faults._track_steps()
    ModelWrapper.forward = failing


@pytest.mark.parametrize(
    ("name", "in_reference", "parallelism"),
    [
        ("guard_on_text", True, FSDP),
        ("distill", True, FSDP),
        full("distill", False, FSDP),
        full("distill", True, CONTEXT),
        full("guard_on_text", True, DDP),
        full("guard", False, FSDP),
    ],
)
def test_running_out_of_memory_in_either_model_is_retried(jobs, alone, tmp_path, name, in_reference, parallelism):
    trained = train(tmp_path / "run", [*jobs[name], *parallelism], 2, partial(run_out_of_memory_once, in_reference))
    assert "Out of memory at" in trained.log
    assert_same_run(trained, alone(name))


@pytest.mark.parametrize(
    ("name", "tuning", "parallelism", "processes"),
    [full("guard", (), HSDP, 4), full("distill", IN_4_BITS, HSDP, 4), full("on_policy", (), DDP, 2)],
)
def test_a_dead_worker_is_replaced_with_no_checkpoint(jobs, alone, tmp_path, name, tuning, parallelism, processes):
    fault = partial(inject_faults, tmp_path, [PlannedFault(1, IN_A_STEP[0], 3)])
    trained = CheckpointlessJob(tmp_path / "run", [*jobs[name], *tuning, *parallelism], processes, 1, fault).finish()
    assert "with no checkpoint read" in trained.log
    assert_same_run(trained, alone(name, *tuning))


@pytest.mark.full
@pytest.mark.parametrize("name", ["distill", "on_policy", "guard_on_text"])
def test_dilocos_replicas_end_with_one_model(jobs, tmp_path, name):
    settings = [f"recipes.diloco.{each}" for each in ("replicas=2", "inner_steps=2", f"store={tmp_path / 'store'}")]
    job = [*jobs[name], "recipes.trainer.strategy=diloco", *settings]
    started = [start(tmp_path / f"replica-{n}", [*job, f"recipes.diloco.replica={n}"]) for n in range(2)]
    first, second = (each.finish().succeeded() for each in started)
    torch.testing.assert_close(weights_of(first), weights_of(second), atol=0, rtol=0)
    assert first.column("val_kl")[-1] == second.column("val_kl")[-1] > 0


def test_a_sample_ends_at_a_spare_row_that_the_teacher_lacks(jobs, tmp_path):
    student = tiny.save_tiny_model(tmp_path / "student", vocab_size=512)
    job = [*jobs["on_policy"], f"recipes.model.name_or_path={student}", "recipes.training.max_steps=1"]
    assert train(tmp_path / "run", job).succeeded().column("grad_norm")[0] > 0


@pytest.mark.full
def test_a_teacher_in_4_bits_is_close_to_the_exact_one(alone):
    exact, rounded = (alone("distill", *extra).column("loss")[0] for extra in ((), IN_4_BITS))
    assert 1e-4 < abs(rounded / exact - 1) < 0.05


@pytest.mark.full
@pytest.mark.integration
def test_with_vllm_the_student_trains_on_the_same_greedy_samples(jobs, alone, tmp_path):
    greedy = "recipes.technique.top_k=1"  # vLLM draws other random numbers than the built-in generator.
    with real_vllm.workers() as vllm:
        trained = vllm.train(
            tmp_path / "run", [*jobs["on_policy"], greedy, "recipes.technique.vllm=colocate", *FSDP], 2
        )
    assert trained.succeeded().outputs.read_state().vllm == "colocate"
    assert_same_run(trained, alone("on_policy", greedy))
