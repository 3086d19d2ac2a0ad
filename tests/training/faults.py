"""Faults to inject into a worker. Each takes the worker's rank last, for use with `functools.partial`."""

import errno
import itertools
import os
import resource
import signal

import psutil
import torch

from launcher.support.store import FolderStore
from launcher.training.model.wrapper import ModelWrapper
from launcher.training.objectives.base import NextTokenLoss
from launcher.training.trainer import Trainer
from tests.support.helpers import wait_until

_now = {"step": 0}


def _track_steps():
    take_step = Trainer.train_step

    def tracked(self, *arguments):
        _now["step"] = self.step + 1
        return take_step(self, *arguments)

    Trainer.train_step = tracked


def hold_at_step(step, until, rank):
    """Wait before this step until a file exists."""
    take_step = Trainer.train_step

    def held(self, *arguments):
        if self.step + 1 == step:
            wait_until(until.exists, "the test")
        return take_step(self, *arguments)

    Trainer.train_step = held


def _in_last_block(action, backward=False):
    """Call `action(model, tokens)` in the middle of each micro-batch, when only some of its collectives are sent."""
    forward = ModelWrapper.forward

    def with_action(self, batch, loss_function):
        def hook(module, inputs, output):
            if backward and output.requires_grad:
                output.register_hook(lambda _: action(self, len(batch.ids)))
            elif not backward:
                action(self, len(batch.ids))

        with self.network.get_decoder().layers[-1].mlp.register_forward_hook(hook):
            return forward(self, batch, loss_function)

    _track_steps()
    ModelWrapper.forward = with_action


def run_out_of_memory(victim, from_step, above_tokens, backward, checkpointing_helps, rank):
    def action(model, tokens):
        helped = checkpointing_helps and model.network.get_decoder().layers[0].gradient_checkpointing
        if rank == victim and _now["step"] >= from_step and tokens > above_tokens and not helped:
            raise torch.OutOfMemoryError("CUDA out of memory (injected)")

    _in_last_block(action, backward)


def fail_fsdp_allocations(victim, reduce_once, rank):
    """Fail the buffer of a micro-batch's first collective, then of its second when the step is redone, and so on."""
    from launcher.training.distributed.sharding import Sharding, _CountedCollectives
    from launcher.training.model_runner import ModelRunner

    allocate = _CountedCollectives.allocate
    use_less_memory = ModelRunner._reduce_memory_use
    initialize = Sharding.__init__
    failed = set()

    def failing(self, size, **options):
        if rank == victim and _now["step"] == 2 and not self.skip and self.armed and self.count not in failed:
            failed.add(self.count)
            self.armed = False  # Not again while it sends the missed collectives.
            raise torch.OutOfMemoryError("CUDA out of memory (injected)")
        return allocate(self, size, **options)

    def with_the_same_limits(self, *arguments):
        limits = self.state_dict()
        use_less_memory(self, *arguments)
        self.load_state_dict(limits)
        self.sharding._collectives.armed = True

    def reducing(self, *arguments):
        initialize(self, *arguments)
        self.reduces_once = reduce_once

    _track_steps()
    _CountedCollectives.armed = True
    _CountedCollectives.allocate = failing
    ModelRunner._reduce_memory_use = with_the_same_limits
    Sharding.__init__ = reducing


def send_signal(victim, step, number, rank):
    _in_last_block(lambda *_: os.kill(os.getpid(), number) if (rank, _now["step"]) == (victim, step) else None)


def raise_error(victim, step, rank):
    def action(*_):
        if (rank, _now["step"]) == (victim, step):
            raise ZeroDivisionError("the first real error")

    _in_last_block(action)


def poison_loss(steps, rank):
    loss = NextTokenLoss.loss
    _track_steps()
    NextTokenLoss.loss = lambda *arguments: (
        loss(*arguments) * (float("nan") if _now["step"] in steps and rank == 0 else 1)
    )


def _at_write(number, action):
    write, count = FolderStore.write, itertools.count(1)
    FolderStore.write = lambda *arguments: action() if next(count) >= number else write(*arguments)


def die_while_saving(victim, write_number, rank):
    if rank == victim:
        _at_write(write_number, lambda: os.kill(os.getpid(), signal.SIGKILL))


def fill_disk(write_number, rank):
    def no_space():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    _at_write(write_number, no_space)


def limit_memory(spare_mib, rank):
    """A real limit, from the moment that the model and the optimizer are in place."""
    run = Trainer.train

    def limited(self):
        before = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + spare_mib * 2**20, before[1]))
        try:
            return run(self)
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, before)

    Trainer.train = limited


def report_memory_of_loading(path, rank):
    from launcher.training import model_runner

    build = model_runner.build_model

    def measured(*arguments, **options):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        build(*arguments, **options)
        path.with_suffix(f".{rank}").write_text(
            str((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024)
        )
        os._exit(0)

    model_runner.build_model = measured
