"""The real training loop's memory: on fake tensors at any size, or really allocated on a small model."""

import json
import weakref
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from launcher.data.examples import Example, Tokens
from launcher.training.batches import MicroBatch
from launcher.training.layout import Layout, Place
from launcher.training.model import build
from launcher.training.model.parts import blocks_of, slots_of
from launcher.training.model.source import ModelSource
from launcher.training.objectives.next_token import NextToken
from launcher.training.optimizer import optimizer_for


class StorageMeter(TorchDispatchMode):
    """The most bytes in live storages during each phase. It reads sizes only, so fake tensors do."""

    def __init__(self):
        super().__init__()
        self.phase, self.peaks, self._sizes, self._total = "load", defaultdict(int), {}, 0

    def _set(self, key, size):
        self._total += size - self._sizes.get(key, 0)
        self._sizes[key] = size
        self.peaks[self.phase] = max(self.peaks[self.phase], self._total)

    def _forget(self, key):
        self._total -= self._sizes.pop(key)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # It comes back as operations on the local part.
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.device.type != "meta":
                storage = tensor.untyped_storage()
                if id(storage) not in self._sizes:
                    weakref.finalize(storage, self._forget, id(storage))
                    self._set(id(storage), storage.nbytes())
        return result

    @contextmanager
    def metering(self):
        resize = torch.UntypedStorage.resize_

        def resized(storage, size):  # How FSDP frees and refills a block, unseen by the dispatcher.
            if id(storage) in self._sizes:
                self._set(id(storage), size)
            return resize(storage, size)

        with mock.patch.object(torch.UntypedStorage, "resize_", resized), self:
            yield


class WithoutFiles(ModelSource):
    """A model of which there is only a config.json."""

    def skeleton(self, dtype):
        with unset_fake_temporarily():
            return super().skeleton(dtype)

    def read(self, names, dtype):
        tensors, tied = {}, set()
        for name, slot in slots_of(self._scratch).items():
            if name in names and isinstance(weight := slot.get(), torch.nn.Parameter) and weight not in tied:
                tied.add(weight)
                tensors[name] = torch.full(weight.shape, 0.01, dtype=dtype)
        return tensors


class OneOfMany(Layout):
    """Rank 0 of a process group whose collectives move nothing."""

    def _start(self, **_):
        dist.init_process_group("fake", rank=0, world_size=self.world_size, store=FakeStore())

    def _own_group(self, groups, backend=None):
        return dist.new_group(groups[0].tolist())

    def close(self):
        if dist.is_initialized():
            dist.destroy_process_group()


def examples_of(tokens, length):
    """Examples that feed the model `length` tokens each, all of them labelled."""
    sequence = Tokens(np.arange(length + 1, dtype=np.int32) % 100, np.arange(length + 1) > 0)
    return [Example((sequence,), "made up")] * (tokens // length)


def _name_phases(model, meter):
    def enter(phase):
        meter.phase = phase

    def before_backward_of(index):
        def hook(_module, _inputs, output):
            hidden = output[0] if isinstance(output, tuple) else output
            if meter.phase == "forward" and hidden.requires_grad:
                hidden.register_hook(lambda _: enter(index))

        return hook

    blocks = [block for block in blocks_of(model.network).values() if not next(block.parameters()).is_meta]
    for index, block in enumerate(blocks):
        block.register_forward_hook(before_backward_of(index), prepend=True)


def _train(config, choices, layout, examples, meter=None):
    """Two passes, so that the second meets the first one's gradients, and an update."""
    recipe, meter = config.recipes, meter or mock.Mock()
    model, _ = build.build_model(recipe, choices, layout, WithoutFiles(config))
    optimizer, objective = optimizer_for(model.trained_parameters(), recipe.training, layout), NextToken()
    _name_phases(model.train(), meter)
    for _ in range(2):
        meter.phase = "forward"
        loss = model(MicroBatch(examples, layout.device), objective.loss)
        meter.phase = "head"
        loss.backward()
    meter.phase = "update"
    with (
        mock.patch.object(torch.nn.utils, "get_total_norm", return_value=0),
        mock.patch.object(layout, "gather", return_value=np.zeros(1)),
    ):  # A fake tensor has no value to read.
        optimizer.update(1e-4, optimizer.combine_gradients())
    return sum(weight.numel() for weight in model.trained_parameters().values())


@contextmanager
def _layout(choices, ranks):
    layout = OneOfMany(Place(0, ranks, 0, ranks), timedelta(minutes=1))
    try:
        layout.form_groups(choices.shard_size, choices.cpu_offload)
        yield layout
    finally:
        layout.close()


def traced_peaks(config, choices, ranks, examples):
    """Bytes by phase: `load`, `forward`, `head`, each block's backward pass under its index, and `update`."""
    meter = StorageMeter()
    if config.recipes.tuning.method == "qlora":  # bitsandbytes computes its code books once, from real values.
        from bitsandbytes.functional import quantize_4bit

        quantize_4bit(torch.ones(64, 64), compress_statistics=True, quant_type="nf4")
    with ExitStack() as stack:
        layout = stack.enter_context(_layout(choices, ranks))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        stack.enter_context(meter.metering())
        # PEFT moves its placeholders to the meta device, which fake tensors do not allow.
        stack.enter_context(mock.patch.object(build, "add_adapters", unset_fake_temporarily()(build.add_adapters)))
        _train(config, choices, layout, examples, meter)
    return dict(meter.peaks)


def allocated_peak(config, choices, ranks, examples):
    """The most bytes that torch's CPU allocator had handed out, by the profiler's record of every allocation."""
    from torch.profiler import ProfilerActivity, profile

    with _layout(choices, ranks) as layout, profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        _train(config, choices, layout, examples)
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
