"""Estimates the time of a training step's GPU kernels, from their FLOPs and the bytes that they move.

The shares of the peaks are the rates of benchmarks/step_cost.py, and the small integers count the tensors that its
kernels read and write.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from launcher.planning.context_parallel import HeadSplit
from launcher.planning.job_constants import takes_fp8
from launcher.planning.model.shape import Attention, Block, Experts, Linear, Mlp, ModelShape, Norm, Recurrent, Sublayer
from launcher.planning.model.weights import TuningSpec

MATMUL_SHARE = 700 / 989  # Of the dense peak.
_ATTENTION_SHARE = 320 / 989
_BANDWIDTH_SHARE = 2.6 / 3.35
_ATTENTION_BACKWARD = 2.5  # Times the forward pass.
_POINTWISE_BACKWARD = 1.6
# A forward pass's traffic in a scan, for each value of a head. It is fitted to the benchmark, without a kernel library.
_SCAN_ELEMENTS = {"delta_rule": 130, "mamba2": 60}


@dataclass
class ForwardCost:
    """The work of the blocks' forward pass. All is per token, but the weights, which are per micro-batch."""

    matmul_flops: float = 0
    fp8_flops: float = 0  # Those among them that FP8 halves.
    attention_flops: float = 0
    exchanged_elements: float = 0  # Of queries, keys, values and outputs, in context parallelism's all-to-all.
    elements: float = 0  # Of activations, read or written outside the large matmuls and attention.
    weight_elements: float = 0  # Read or written to convert weights, or by matmuls with too few rows to hide that.


class PassCounts(NamedTuple):
    forwards: float  # With those that recompute, and those of a reference model.
    matmul_backwards: int  # 1 for the inputs' gradients, and 1 more if the weights train.


def _add_linear(cost: ForwardCost, linear: Linear, rows: int, tuning: TuningSpec, fp8: bool) -> None:
    flops = 2 * rows * linear.in_features * linear.out_features
    widths = rows * (linear.in_features + linear.out_features)
    cost.matmul_flops += flops
    if tuning.adapter_parameters(linear):
        cost.elements += widths * (1.5 if linear.experts > 1 or tuning.dropout else 1)
        if tuning.method == "dora":
            cost.elements += 2 * linear.out_features
            cost.weight_elements += 2 * linear.numel
    if tuning.in_nf4(linear) or linear.experts > 1:
        cost.weight_elements += linear.numel * (1.3 if tuning.in_nf4(linear) else 0.5)
    elif fp8 and takes_fp8(linear.in_features, linear.out_features):
        cost.fp8_flops += flops
        cost.elements += 1.2 * widths
        cost.weight_elements += 2 * linear.numel


def _pointwise_elements(layer: Sublayer, hidden_size: int) -> float:
    residual = 2.3 * hidden_size
    match layer:
        case Norm():
            return 2 * layer.width
        case Attention():
            return residual + 2 * (layer.heads + layer.kv_heads) * layer.head_dim * (2 if layer.norms else 1)
        case Experts():
            up, down = layer.linears
            return residual + layer.experts_per_token * (up.out_features + down.in_features + 3 * up.in_features)
        case Mlp():
            return residual + len(layer.linears) * layer.linears[-1].in_features
        case Recurrent():
            return residual + _SCAN_ELEMENTS[layer.kind] * layer.heads * layer.value_dim
    return 0


def _add_attention(cost: ForwardCost, layer: Attention, length: float, context_parallel: int) -> None:
    split = HeadSplit(layer.heads, layer.kv_heads, context_parallel)
    heads = split.heads_per_rank * context_parallel  # With those that pad.
    cost.attention_flops += 4 * heads * layer.head_dim * min(length / 2, layer.window or length)
    if context_parallel > 1:
        cost.exchanged_elements += 2 * (heads + split.kv_heads_per_rank * context_parallel) * layer.head_dim


@lru_cache(maxsize=64)
def mlp_cost(shape: ModelShape, tuning: TuningSpec, fp8: bool) -> ForwardCost:
    """Add up the work of the MLPs and the experts alone."""
    blocks = (Block(tuple(each for each in block.sublayers if isinstance(each, Mlp))) for block in shape.blocks)
    return forward_cost(replace(shape, blocks=tuple(blocks)), tuning, 1, fp8)


@lru_cache(maxsize=512)
def forward_cost(
    shape: ModelShape, tuning: TuningSpec, length: float, fp8: bool = False, context_parallel: int = 1
) -> ForwardCost:
    """Add up the blocks' work on sequences of this length."""
    total = ForwardCost()
    for block, count in shape.block_counts.items():
        cost = ForwardCost()
        for layer in block.sublayers:
            rows = layer.experts_per_token if isinstance(layer, Experts) else 1
            for linear in layer.linears:
                _add_linear(cost, linear, rows, tuning, fp8)
            cost.elements += _pointwise_elements(layer, shape.hidden_size)
            if isinstance(layer, Attention):
                _add_attention(cost, layer, length, context_parallel)
        for name, value in vars(cost).items():
            setattr(total, name, getattr(total, name) + count * value)
    return total


def training_flops(cost: ForwardCost, passes: PassCounts) -> float:
    """Return the blocks' FLOPs per token."""
    attention = cost.attention_flops * (passes.forwards + _ATTENTION_BACKWARD)
    return cost.matmul_flops * (passes.forwards + passes.matmul_backwards) + attention


class GpuRates(NamedTuple):
    """A GPU's peaks, per second."""

    flops: float
    elements: float  # Its memory bandwidth, in the compute dtype.

    def matmul_seconds(self, flops: float) -> float:
        return flops / (self.flops * MATMUL_SHARE)

    def traffic_seconds(self, elements: float) -> float:
        return elements / (self.elements * _BANDWIDTH_SHARE)

    def attention_seconds(self, cost: ForwardCost, passes: PassCounts) -> float:
        """Return attention's part of `seconds_per_token`."""
        return cost.attention_flops * (passes.forwards + _ATTENTION_BACKWARD) / (self.flops * _ATTENTION_SHARE)

    def seconds_per_token(self, cost: ForwardCost, passes: PassCounts) -> float:
        matmuls = cost.matmul_flops * (passes.forwards + passes.matmul_backwards)
        matmuls -= cost.fp8_flops / 2 * (passes.forwards + 1)  # The weights' gradients are not in FP8.
        pointwise = self.traffic_seconds(cost.elements * (passes.forwards + _POINTWISE_BACKWARD))
        return self.matmul_seconds(matmuls) + self.attention_seconds(cost, passes) + pointwise

    def seconds_per_micro_batch(self, cost: ForwardCost, passes: PassCounts, trainable_parameters: int) -> float:
        """Return the time that goes to weights and not to tokens. A float32 gradient is read, added to and written."""
        return self.traffic_seconds(cost.weight_elements * (passes.forwards + 1) + 6 * trainable_parameters)
