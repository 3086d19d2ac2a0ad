"""Long examples at real model sizes on the simulated H100: the allocator's peak beside the plan's.

python -m benchmarks.long_context                      each target, under the plan that a launch would choose
python -m benchmarks.long_context 8B --longest         at the greatest length that a launch accepts
python -m benchmarks.long_context 70B --length 120000 --layers 4 --set recipes.training.tiled_mlp=true

One process stands for rank 0, and its collectives move nothing. Pinned memory is counted, but takes no RAM.
`training.cpu_offload` is off, because the optimizer would really run on the host: 16 GB for one rank of the 8B model.
"""

import argparse
import logging
import tempfile
from bisect import bisect_left
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from launcher.api import load
from launcher.data.examples import Example, TokenSequence
from launcher.planning.assessment import Assessment, assess
from launcher.planning.estimation.allocator import GIB
from launcher.planning.execution_plan import ExecutionPlan
from launcher.recipe.schema import Config
from launcher.training.distributed.parallel_dims import RankInfo
from launcher.training.objectives.base import ListDataset
from launcher.training.optimizer import build_optimizer
from launcher.training.self_check.check import SelfCheck
from tests.cuda.harness import SimulatedGPUs, occupy
from tests.planning.cases import LLAMA_70B, Case
from tests.planning.measuring import OneOfMany, WithoutFiles, save_config
from tests.support.environment import seal
from tests.training.plain import runner_for

LLAMA_8B = "meta-llama/Llama-3.1-8B-Instruct"
_GPUS_PER_NODE = 8
_NCCL_MIB = 1024  # Of two communicators, which the fake process group lacks.
_LENGTH_STEP = 1000
_MAX_LENGTH = 20_000_000


@dataclass(frozen=True)
class Target:
    """A job on p5 instances whose steps have one example. Each of its tokens is a label."""

    name: str
    model: str
    tuning: str
    gpus: int
    length: int
    overrides: tuple[str, ...] = ()
    layers: int | None = None  # In place of the model's own number.

    def assess(self, folder: Path) -> Assessment:
        """Plan the job as a launch does."""
        case = Case(self.model, self.tuning, shape={"max_position_embeddings": _MAX_LENGTH})
        model = save_config((case.with_layers(self.layers) if self.layers else case).config_json, folder)
        settings = {"model.name_or_path": model, "data.train": "builtin:none", "data.max_length": self.length}
        settings |= {"training.global_batch_size": 1, "trainer.num_nodes": max(1, self.gpus // _GPUS_PER_NODE)}
        settings["training.cpu_offload"] = "false"
        overrides = [f"tuning={self.tuning}", f"instance_type={'p5.4xlarge' if self.gpus == 1 else 'p5.48xlarge'}"]
        config = load([*overrides, *(f"recipes.{key}={value}" for key, value in settings.items()), *self.overrides])
        return assess(config, None, None)

    def longest(self, folder: Path) -> "Target":
        """Return the same job at the greatest length that the planner accepts."""
        lengths = range(_LENGTH_STEP, _MAX_LENGTH, _LENGTH_STEP)
        refused = bisect_left(lengths, True, key=lambda length: not replace(self, length=length).assess(folder).fits)
        return replace(self, length=lengths[max(refused - 1, 0)])


TARGETS = (
    Target("8B QLoRA, 1 GPU", LLAMA_8B, "qlora", 1, 400_000),
    Target("70B QLoRA, 1 GPU", LLAMA_70B, "qlora", 1, 100_000),
    Target("8B full, 8 GPUs", LLAMA_8B, "full", 8, 2_000_000),
    Target("8B full, 8 GPUs", LLAMA_8B, "full", 8, 4_000_000),
    Target(
        "Qwen3-32B full, 32 GPUs", "Qwen/Qwen3-32B", "full", 32, 131_072, ("recipes.training.activation_offload=false",)
    ),
)


class Measured(NamedTuple):
    """One rank's peaks, in GiB."""

    allocated: float
    reserved: float
    pinned: float


def run_step(config: Config, plan: ExecutionPlan, gpus: int) -> Measured:
    """Run the self-check, the memory probe and one step, as a job does. Call it in a fresh process."""
    logging.basicConfig(level=logging.WARNING)
    if gpus > 1:
        occupy(_NCCL_MIB)
    length = config.recipes.data.max_length
    sequence = TokenSequence(np.arange(length, dtype=np.int32) % 100, np.arange(length) > 0)
    examples = ListDataset([Example((sequence,), "made up")])
    mesh = OneOfMany(RankInfo(0, gpus, 0, min(gpus, _GPUS_PER_NODE)), timedelta(minutes=1))
    mesh.create_groups(plan.shard_size, plan.cpu_offload, plan.context_parallel)
    runner = runner_for(config, plan, mesh, WithoutFiles(config))
    optimizer = build_optimizer(runner.model.trainable_parameters(), config.recipes.training, mesh)
    limits = runner.state_dict()
    assert SelfCheck(runner, examples).run().passed
    runner.probe_memory(examples, batch_size=1)
    runner.forward_backward(examples, [0], reduce_gradients=True)
    optimizer.step(1e-4, optimizer.reduce_gradients(already_summed=runner.reducer.has_summed))
    assert runner.state_dict() == limits, "memory ran out, and the job went on under another plan"
    pinned = torch.cuda.host_memory_stats()["allocated_bytes.peak"]
    return Measured(torch.cuda.max_memory_allocated() / GIB, torch.cuda.max_memory_reserved() / GIB, pinned / GIB)


def measure(target: Target, folder: Path) -> tuple[Assessment, Measured]:
    assessment = target.assess(folder / "model")
    return assessment, SimulatedGPUs(folder).call(run_step, assessment.config, assessment.plan, target.gpus)


def planned_gib(assessment: Assessment) -> float:
    """Return the plan's peak of allocated memory."""
    assert assessment.estimate
    return sum(assessment.estimate.tensors) / GIB


def _row(target: Target, assessment: Assessment, measured: Measured) -> str:
    plan = assessment.plan
    options = [name for name in ("tiled_mlp", "activation_offload", "cpu_offload") if getattr(plan, name)]
    if plan.context_parallel > 1:
        options.append(f"context_parallel={plan.context_parallel}")
    cells = [
        target.name,
        f"{target.length:,}",
        "yes" if assessment.fits else "no",
        ", ".join([plan.strategy, *options]),
    ]
    cells += [f"{measured.allocated:.1f}", f"{planned_gib(assessment):.1f}"]
    cells += [f"{planned_gib(assessment) / measured.allocated - 1:+.1%}", f"{measured.reserved:.1f}"]
    cells.append(f"{measured.pinned * min(target.gpus, _GPUS_PER_NODE):,.0f}")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("word", nargs="?", default="", help="only the targets whose name has it")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--length", type=int, help="in place of the target's")
    length.add_argument("--longest", action="store_true", help="the greatest length that a launch accepts")
    parser.add_argument("--layers", type=int, help="in place of the model's, for a quick try")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="an override")
    options = parser.parse_args()
    print("| Job | Tokens | Accepted | Plan | Peak, GiB | Planned | Error | Reserved | Pinned per node |")
    print("|---|--:|---|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        seal(folder)
        for each in {target.name: target for target in TARGETS}.values() if options.longest else TARGETS:
            if options.word in each.name:
                overrides = (*each.overrides, *options.set)
                target = replace(each, length=options.length or each.length, layers=options.layers, overrides=overrides)
                if options.longest:
                    target = target.longest(folder / "model")
                print(_row(target, *measure(target, folder)), flush=True)


if __name__ == "__main__":
    from benchmarks import long_context  # The simulated GPU's process finds `run_step` by its module's name.

    long_context.main()
