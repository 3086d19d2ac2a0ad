"""Data and helpers for the alignment tests."""

import random

import pytest
import torch
from safetensors.torch import load_file

from launcher.training.optimizer import Optimizer


def pairs(count):
    generator = random.Random(0)
    terms = [[generator.randrange(100) for _ in range(generator.randint(2, 6))] for _ in range(count)]
    return [
        {
            "prompt": "+".join(map(str, each)),
            "chosen": f"It is {sum(each)}, thanks" + "!" * generator.randrange(5),
            "rejected": "No" + "?" * generator.randint(1, 20),
        }
        for each in terms
    ]


def keep_gradients(path, rank):
    """A worker's hook: write the gradient of every update to `path`."""
    update, seen = Optimizer.update, []

    def recording(self, *arguments):
        seen.append({name: weight.grad.clone() for name, weight in self.parameters.items() if weight.grad is not None})
        torch.save(seen, path)
        update(self, *arguments)

    Optimizer.update = recording


def assert_same_gradients(ours, model):
    theirs = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    theirs = {name.removeprefix("base_model.model."): gradient for name, gradient in theirs.items()}
    assert ours.keys() == theirs.keys()
    assert max(gradient.abs().max() for gradient in theirs.values()) > 1e-3
    for name, gradient in theirs.items():
        torch.testing.assert_close(ours[name], gradient, atol=1e-5, rtol=1e-4, msg=lambda text, n=name: f"{n}: {text}")


def assert_same_run(run, reference, *columns):
    run.assert_same_as(reference)
    for column in (*columns, "tokens"):
        assert any(value is not None for value in reference.column(column)), column
        assert run.column(column) == pytest.approx(reference.column(column), abs=1e-4), column
    ours, theirs = (load_file(next(each.outputs.model_dir.glob("*.safetensors"))) for each in (run, reference))
    assert sum((ours[name] - theirs[name]).abs().sum() for name in theirs) < 1e-4 * sum(map(torch.numel, ours.values()))
