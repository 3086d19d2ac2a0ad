"""Faults to plant in the fast path, each with the optimization that the self-check should blame.

Each takes a function that replaces an attribute: `monkeypatch.setattr` in a test, `setattr` in a worker.
"""

import numpy as np

from launcher.data.prefixes import PrefixTree
from launcher.training.batching.micro_batch import MicroBatch
from launcher.training.model import activation_offload, attention, lm_head, tiling
from launcher.training.model.fused import lora, mlp, norms, rope


def leaking_mask(replace):
    """Each packed example sees those before it."""
    init = attention.PackedAttention.__init__
    replace(
        attention.PackedAttention, "__init__", lambda self, lengths, _, **more: init(self, [sum(lengths)], None, **more)
    )


def wrong_position(replace):
    """A sequence that branches off a shared prefix counts its positions from 0 again."""
    init = PrefixTree.__init__

    def restarting(self, *arguments, **options):
        init(self, *arguments, **options)
        self.positions = np.concatenate([np.arange(length) for length in self.lengths])

    replace(PrefixTree, "__init__", restarting)


def wrong_loss_gradient(replace):
    """The loss is right, and its gradient is half of what it should be."""
    backward = lm_head._ChunkedLoss.backward
    replace(lm_head._ChunkedLoss, "backward", staticmethod(lambda ctx, gradient: backward(ctx, gradient / 2)))


def wrong_later_chunks(replace):
    """Only the first chunk of the loss has a gradient."""
    chunk_loss = lm_head.ChunkedHeadOutput.chunk_loss

    def first_only(self, logits, chunk, *arguments):
        loss, gradient = chunk_loss(self, logits, chunk, *arguments)
        return loss, gradient * 0 if gradient is not None and chunk.start else gradient

    replace(lm_head.ChunkedHeadOutput, "chunk_loss", first_only)


def wrong_adapter_gradient(replace):
    """LoRA's A gets no gradient, which is also the right one for as long as B is zero."""
    backward = lora._JoinedLora.backward

    def without_a(ctx, *output_grads):
        gradients = list(backward(ctx, *output_grads))
        of_a = slice(2, 2 + len(ctx.layers))
        gradients[of_a] = [each * 0 for each in gradients[of_a]]
        return tuple(gradients)

    replace(lora._JoinedLora, "backward", staticmethod(without_a))


def wrong_norm(replace):
    """The norms' epsilon is far too large."""
    rms_norm = norms.rms_norm
    replace(norms, "rms_norm", lambda values, shape, weight, _: rms_norm(values, shape, weight, 1e-2))


def wrong_activation(replace):
    replace(mlp, "silu", lambda gate: gate.relu())


def wrong_rope_gradient(replace):
    """The backward pass does not rotate back."""
    replace(rope._Rope, "backward", staticmethod(lambda _, *gradients: (None, None, None, *gradients)))


def crashing_mlp(replace):
    """As a kernel does that was built for other sizes. It comes after some of FSDP's collectives."""

    def silu(_):
        raise ValueError("no kernel for this size")

    replace(mlp, "silu", silu)


def crashing_rope_gradient(replace):
    """The same in the middle of a backward pass."""

    def backward(*_):
        raise ValueError("no kernel for this size")

    replace(rope._Rope, "backward", staticmethod(backward))


def skipped_mlp(replace):
    """The last block's MLP leaves out every other token that a label needs."""
    init = MicroBatch.__init__

    def with_fewer_tokens(self, *arguments, **options):
        init(self, *arguments, **options)
        self.output_indices = self.output_indices[::2]

    replace(MicroBatch, "__init__", with_fewer_tokens)


def repeated_tile(replace):
    """The last tile of a tiled module is computed from the tokens of the first."""
    tiles = tiling._tiles

    def repeating(tensors, size):
        first, *others = tiles(tensors, size)
        if others:
            output, inputs, *rest = others[-1]
            others[-1] = output, first[1].narrow(1, 0, inputs.shape[1]), *rest
        return [first, *others]

    replace(tiling, "_tiles", repeating)


def lost_prefetch(replace):
    """An offloaded input is used before its copy has arrived."""
    start_copy = activation_offload.ActivationOffload._start_copy

    def only_to_host(self, saved, *, to_host):
        return start_copy(self, saved, to_host=True) if to_host else saved.on_device.fill_(1)

    replace(activation_offload.ActivationOffload, "_start_copy", only_to_host)


BLAMED = {
    leaking_mask: "packing",
    wrong_position: "shared_prefixes",
    wrong_loss_gradient: "chunked_loss",
    wrong_later_chunks: "chunked_loss",
    wrong_adapter_gradient: "lora_layers",
    wrong_norm: "fused_norms",
    wrong_activation: "fused_mlp",
    wrong_rope_gradient: "fused_rope",
    skipped_mlp: "last_mlp_at_labels",
}


def plant(fault, victim, rank):
    """For a worker. With no victim, every rank has the fault."""
    if victim in (None, rank):
        fault(setattr)
