"""The shape of a model: its transformer blocks, each a list of sublayers with their sizes."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

NormKind = Literal["rms", "rms_float32", "layer"]  # `rms_float32` applies its weight before it casts back.
Activation = Literal["gated", "plain", "clamped"]  # `clamped` is gpt-oss's.


class CannotEstimate(Exception):
    """The planner has no formula for this job. The message says why."""


@dataclass(frozen=True)
class Linear:
    """A linear layer, or the fused weight of several experts."""

    path: str  # Within its block, such as self_attn.q_proj.
    in_features: int
    out_features: int
    bias: bool = False
    experts: int = 1
    skipped: bool = False  # It gets neither an adapter nor 4-bit weights.

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def numel(self) -> int:
        """The elements of the weight, without the bias."""
        return self.experts * self.in_features * self.out_features

    @property
    def parameters(self) -> int:
        return self.numel + (self.experts * self.out_features if self.bias else 0)


@dataclass(frozen=True, kw_only=True)
class Sublayer:
    """One part of a block. Used by itself, it stands for plain linear layers."""

    linears: tuple[Linear, ...] = ()  # In the order in which they run.
    other_parameters: int = 0


@dataclass(frozen=True, kw_only=True)
class Norm(Sublayer):
    width: int
    kind: NormKind = "rms"


@dataclass(frozen=True, kw_only=True)
class Attention(Sublayer):
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    norms: tuple[Norm, ...] = ()  # Of queries, keys and values.
    sinks: bool = False
    gated: bool = False
    owns_kv: bool = True  # False if it reads an earlier block's keys and values.
    stores_kv: bool = False  # The model keeps its keys and values for later blocks, until the micro-batch ends.


@dataclass(frozen=True, kw_only=True)
class Mlp(Sublayer):
    activation: Activation = "gated"


@dataclass(frozen=True, kw_only=True)
class Experts(Mlp):
    """A mixture of experts with fused weights."""

    experts_per_token: int


@dataclass(frozen=True, kw_only=True)
class Recurrent(Sublayer):
    """A scan over chunks of the sequence, with a state of heads x key_dim x value_dim."""

    kind: Literal["delta_rule", "mamba2"]
    heads: int
    key_dim: int
    value_dim: int
    key_heads: int  # Or Mamba's groups. Several heads share each.
    conv_width: int
    conv_parameters: int  # Those of `conv1d`, among `other_parameters`.
    chunk_size: int


@dataclass(frozen=True)
class Block:
    """One decoder layer."""

    sublayers: tuple[Sublayer, ...]
    number: int | None = None  # Only of a layer that `modules_to_save` names, and that so differs from the others.

    @property
    def linears(self) -> Iterator[Linear]:
        return (linear for sublayer in self.sublayers for linear in sublayer.linears)

    @cached_property
    def parameters(self) -> int:
        return sum(each.parameters for each in self.linears) + sum(each.other_parameters for each in self.sublayers)


@dataclass(frozen=True)
class Quantization:
    """The format of a checkpoint that was published quantized."""

    method: str
    bytes_per_weight: float


@dataclass(frozen=True, eq=False)
class ModelShape:
    """All sizes of a model that decide its memory and FLOPs. The root is everything outside the blocks."""

    hidden_size: int
    vocab_size: int
    tied: bool  # The LM head shares the embeddings' weight.
    blocks: tuple[Block, ...]
    layer_numbers: tuple[int, ...]  # Of each block, as in `layers.0`. Layers that text never runs are left out.
    packs: bool  # Several examples can share a micro-batch.
    soft_cap: bool = False
    has_dynamic_rope: bool = False  # Its frequencies follow the largest position in the input.
    other_root_parameters: int = 0  # Besides the embeddings and the head.
    root_modules: Mapping[str, int] = field(default_factory=dict)  # Those of them that are not in the final norm.
    per_layer_input_width: int = 0  # Of the embeddings that go straight to each block, summed over the blocks.
    unused_parameters: int = 0  # Of vision and audio towers and of cross-attention, which are never loaded.
    trainable_vision_parameters: int = 0  # In a job with pictures. FSDP gathers them with the root.
    frozen_vision_parameters: int = 0  # Every GPU holds them all.
    quantization: Quantization | None = None
    vllm: bool = True  # vLLM has a class for its architecture.
    vllm_merges: tuple[str, ...] = ()  # Layers whose adapters vLLM gets merged into their weights.

    @property
    def head_parameters(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def root_parameters(self) -> int:
        return self.head_parameters * (1 if self.tied else 2) + self.other_root_parameters

    @cached_property
    def block_counts(self) -> Counter[Block]:
        return Counter(self.blocks)

    @cached_property
    def recurrent_kinds(self) -> set[str]:
        """The kinds of its recurrent layers. Generation shares no prefix in a model that has any."""
        return {each.kind for block in self.block_counts for each in block.sublayers if isinstance(each, Recurrent)}

    @cached_property
    def block_kinds(self) -> tuple[int, ...]:
        """For each block, its index in `block_counts`. Formulas are worked out once for each kind."""
        kinds = {block: kind for kind, block in enumerate(self.block_counts)}
        return tuple(kinds[block] for block in self.blocks)

    @cached_property
    def peak_candidates(self) -> list[int]:
        """The blocks at which memory can peak: the last of those that are alike and have like neighbors."""
        kinds = self.block_kinds
        triples = zip((None, *kinds), kinds, (*kinds[1:], None), strict=False)
        return list({triple: index for index, triple in enumerate(triples)}.values())

    @cached_property
    def loaded_parameters(self) -> int:
        in_blocks = sum(block.parameters * count for block, count in self.block_counts.items())
        return self.root_parameters + in_blocks + self.trainable_vision_parameters + self.frozen_vision_parameters

    @property
    def parameters(self) -> int:
        return self.loaded_parameters + self.unused_parameters


def _layer_splits_among(layer: Sublayer, gpus: int) -> bool:
    match layer:
        case Attention():  # KV heads are copied if they are fewer than the GPUs.
            return layer.heads % gpus == 0 and (layer.kv_heads % gpus == 0 or gpus % layer.kv_heads == 0)
        case Recurrent():
            is_copied = layer.kind == "mamba2" and layer.key_heads == 1
            return layer.heads % gpus == 0 and (is_copied or layer.key_heads % gpus == 0)
        case Mlp():
            return layer.linears[-1].in_features % gpus == 0
    return True


def splits_among(shape: ModelShape, gpus: int) -> bool:
    """Tell whether vLLM's tensor parallelism can divide every layer's heads and width among this many GPUs."""
    return all(_layer_splits_among(layer, gpus) for block in shape.block_counts for layer in block.sublayers)
