"""Runs the real training step of a model that has only a config.json, and measures its memory."""

import json
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from launcher.data.examples import Example, TokenSequence
from launcher.training.distributed.mesh import Mesh
from launcher.training.distributed.parallel_dims import RankInfo
from launcher.training.model.fp8 import convert_to_fp8
from launcher.training.model.nf4 import verify_gathered_weights
from launcher.training.model.source import ModelSource
from launcher.training.model.structure import parameter_refs
from launcher.training.objectives.base import ListDataset, NextTokenLoss
from launcher.training.objectives.dpo import DpoLoss
from launcher.training.optimizer import build_optimizer
from tests.cuda.simulator import use_kernel_libraries
from tests.training.plain import runner_for


class Peaks(NamedTuple):
    """Bytes in the measures of torch's CUDA allocator."""

    allocated: float
    reserved: float


class WithoutFiles(ModelSource):
    has_untied_head = False
    reads_from_files = False

    def read(self, names, dtype):
        tensors, tied = {}, set()
        for name, ref in parameter_refs(self._loading_model).items():
            if name in names and isinstance(weight := ref.get(), torch.nn.Parameter) and weight not in tied:
                tied.add(weight)
                tensors[name] = torch.empty(weight.shape, dtype=dtype)
                if not torch.cuda.is_available():  # The simulated GPU never reads them, so they take no memory.
                    tensors[name].fill_(0.01)
        return tensors


class OneOfMany(Mesh):
    """Rank 0 of a process group whose collectives move nothing."""

    def _init_process_group(self, **_):
        dist.init_process_group("fake", rank=0, world_size=self.world_size, store=FakeStore())

    def _new_group(self, groups, backend=None):
        return dist.new_group(groups[0])

    def close(self):
        if dist.is_initialized():
            dist.destroy_process_group()


@contextmanager
def _fake_mesh(plan, ranks):
    mesh = OneOfMany(RankInfo(0, ranks, 0, ranks), timedelta(minutes=1))
    try:
        mesh.create_groups(plan.shard_size, plan.cpu_offload, plan.context_parallel)
        yield mesh
    finally:
        mesh.close()


def _examples(recipe, count):
    """Examples of `max_length` tokens, all of them labels. For DPO each is a pair."""
    length = recipe.data.max_length
    sequence = TokenSequence(np.arange(length, dtype=np.int32) % 100, np.arange(length) > 0)
    return ListDataset([Example((sequence,) * (2 if recipe.technique.name == "dpo" else 1), "made up")] * count)


def _train(config, plan, mesh):
    """Build the model, probe as a job on GPUs does, and take a step of two micro-batches a rank."""
    recipe = config.recipes
    runner = runner_for(config, plan, mesh, WithoutFiles(config))
    model = runner.model
    if recipe.training.fp8:
        use_kernel_libraries()
        convert_to_fp8(model.network)
    optimizer = build_optimizer(model.trainable_parameters(), recipe.training, mesh)
    limits = runner.state_dict()
    per_micro_batch = max(1, runner.max_tokens // int(_examples(recipe, 1).lengths[0]))
    examples = _examples(recipe, 2 * mesh.dims.dp_size * per_micro_batch)
    indices, objective = range(len(examples)), NextTokenLoss()
    if recipe.technique.name == "dpo":
        objective = DpoLoss(recipe.technique, np.zeros((len(examples), 2)), examples, indices)
    if mesh.device.type == "cuda":
        verify_gathered_weights(model.network, mesh)
        runner.probe_memory(examples, len(examples))
    runner.forward_backward(examples, indices, objective)
    optimizer.step(1e-4, optimizer.reduce_gradients())
    assert runner.state_dict() == limits, "memory ran out, and the job went on with smaller micro-batches"


def cuda_peaks(config, plan, ranks):
    """Call it in a fresh process."""
    with _fake_mesh(plan, ranks) as mesh:
        _train(config, plan, mesh)
    return Peaks(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())


def cpu_peak(config, plan, ranks):
    """The most bytes that torch's CPU allocator had handed out, by the profiler's record of every allocation."""
    from torch.profiler import ProfilerActivity, profile

    with _fake_mesh(plan, ranks) as mesh, profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        _train(config, plan, mesh)
    pending, changes = list(record.profiler.kineto_results.experimental_event_tree()), []
    while pending:
        event = pending.pop()
        pending += event.children
        if hasattr(event.extra_fields, "alloc_size"):
            changes.append((event.start_time_ns, event.extra_fields.ptr, event.extra_fields.alloc_size))
    live, total, peak = {}, 0, 0
    for _, address, size in sorted(changes):  # By address, as an earlier test's tensors may be freed in the middle.
        total += max(size, 0) - live.pop(address, 0)
        live[address], peak = max(size, 0), max(peak, total)
    return peak


def save_config(settings, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    return folder
