"""Counts a model's trainable parameters under a tuning method, and the bytes that its weights take."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache

from launcher.planning.model.shape import Attention, Block, Experts, Linear, ModelShape, Norm, Recurrent
from launcher.recipe.schema.model import ALL_LINEAR, EMBED_TOKENS, LM_HEAD, VOCABULARY_LAYERS, Model, Tuning, usual_name

FLOAT32 = 4  # Bytes.
# Four bits per weight, and a one-byte scale per 64 weights. Each 256 scales share a float32.
_NF4_BYTES = 1 / 2 + 1 / 64 + FLOAT32 / (64 * 256)
ROUTERS = {"gate", "router", "proj"}  # Gemma 4 has `router.proj`.
CONVOLUTION = "conv1d"
_IN_ONE_LAYER = re.compile(r"(?:.*\.)?(?P<number>\d+)\.(?P<path>.+)")  # Such as model.layers.0.mlp.
_FINAL_NORMS = {"norm", "norm_f", "ln_f"}
_HEAD_NORMS = {"q_norm", "k_norm"}


@dataclass(frozen=True)
class TuningSpec:
    """`recipes.tuning` as a hashable value, so that it can key a cache."""

    method: str
    rank: int
    dropout: bool
    targets: tuple[str, ...]
    modules_to_save: tuple[str, ...] = ()
    trainable_tokens: int = 0
    unties_head: bool = False

    @classmethod
    def of(cls, tuning: Tuning, model: Model | None = None) -> "TuningSpec":
        return cls(
            method=tuning.method,
            rank=tuning.rank,
            dropout=tuning.dropout > 0,
            targets=tuple(tuning.target_modules),
            modules_to_save=tuple(tuning.modules_to_save),
            trainable_tokens=len(model.special_tokens) if model else 0,
            unties_head=tuning.unties_head(model.adapter if model else None),
        )

    @property
    def full(self) -> bool:
        return self.method == "full"

    @property
    def named_layers(self) -> frozenset[int]:
        """The numbers of the layers that `modules_to_save` names one by one."""
        return frozenset(int(found["number"]) for found in map(_IN_ONE_LAYER.fullmatch, self.modules_to_save) if found)

    def in_layer(self, number: int | None) -> "TuningSpec":
        """Return the tuning of one layer: without the modules that are saved only in others."""
        names = []
        for name in self.modules_to_save:
            found = _IN_ONE_LAYER.fullmatch(name)
            if not found:
                names.append(name)
            elif int(found["number"]) == number:
                names.append(found["path"])
        return replace(self, modules_to_save=tuple(names))

    def trains_in_full(self, path: str) -> bool:
        """Tell whether a module's own weights train. `path` is within a block, or is the name of one outside them."""
        return self.full or any(path == usual_name(name) or f".{name}." in f".{path}." for name in self.modules_to_save)

    def adapts(self, vocabulary_layer: str) -> bool:
        """Tell whether `embed_tokens` or `lm_head` gets LoRA."""
        return not self.full and vocabulary_layer in map(usual_name, self.targets)

    def adapter_parameters(self, linear: Linear) -> int:
        targeted = any(target == ALL_LINEAR or f".{linear.path}".endswith(f".{target}") for target in self.targets)
        unsupported = linear.experts > 1 and (self.method == "dora" or self.dropout)
        if self.trains_in_full(linear.path) or linear.skipped or unsupported or not targeted:
            return 0
        magnitudes = linear.out_features if self.method == "dora" else 0
        return linear.experts * self.rank * (linear.in_features + linear.out_features) + magnitudes

    def in_nf4(self, linear: Linear) -> bool:
        return self.method == "qlora" and not linear.skipped and not self.trains_in_full(linear.path)


@dataclass(frozen=True)
class ParamGroup:
    """Weights that FSDP gathers together: one block, or the root."""

    trainable: int  # Parameters, stored in float32.
    frozen_bytes: float
    unsharded_bytes: float = 0  # FSDP leaves a frozen vision tower, and AWQ's and GPTQ's weights, whole on every GPU.
    keeps_dtypes: bool = False  # FSDP casts nothing as it gathers, since a cast would change 4-bit weights.

    @property
    def stored_bytes(self) -> float:
        return self.frozen_bytes + self.trainable * FLOAT32

    def gathered_bytes(self, compute_bytes: int) -> float:
        return self.stored_bytes if self.keeps_dtypes else self.frozen_bytes + self.trainable * compute_bytes


@dataclass(frozen=True)
class Weights:
    """All weights of a model, by FSDP's groups."""

    root: ParamGroup
    blocks: tuple[ParamGroup, ...]
    total: ParamGroup


def is_norm(module: str) -> bool:
    """Tell whether a module's name is that of a normalization layer."""
    return "norm" in module or module.startswith("ln_")


def _saved_in_block(shape: ModelShape, block: Block, tuning: TuningSpec) -> int:
    """Count a block's parameters in `modules_to_save`. Norms have no names here, so each name stands for one norm."""
    saved = sum(linear.parameters for linear in block.linears if tuning.trains_in_full(linear.path))
    names = set(map(usual_name, tuning.modules_to_save))
    for layer in block.sublayers:
        parents = {linear.path.partition(".")[0] for linear in layer.linears}
        if names & parents or (isinstance(layer, Experts) and names & ROUTERS):
            saved += layer.other_parameters
        elif isinstance(layer, Attention) and layer.norms:
            saved += layer.head_dim * len(names & _HEAD_NORMS)
        elif isinstance(layer, Recurrent) and CONVOLUTION in names:
            saved += layer.conv_parameters
    norms = [layer.other_parameters for layer in block.sublayers if isinstance(layer, Norm)]
    return saved + sum(norms[: sum(map(is_norm, names - _HEAD_NORMS - _FINAL_NORMS - shape.root_modules.keys()))])


def saved_root_parameters(shape: ModelShape, tuning: TuningSpec) -> int:
    """Count the parameters of `shape.root_modules` that train."""
    return sum(size for name, size in shape.root_modules.items() if tuning.trains_in_full(name))


def _root(shape: ModelShape, tuning: TuningSpec, compute_bytes: int) -> ParamGroup:
    if tuning.full:
        return ParamGroup(shape.root_parameters, 0)
    saved = [name for name in VOCABULARY_LAYERS if tuning.trains_in_full(name)]
    adapted = [name for name in VOCABULARY_LAYERS if tuning.adapts(name)]
    is_copied = shape.tied and bool(saved) and tuning.unties_head
    matrices = 1 if shape.tied and not is_copied else 2
    in_full = min(len(saved), matrices) * shape.head_parameters + saved_root_parameters(shape, tuning)
    if any(map(tuning.trains_in_full, _FINAL_NORMS)):
        in_full += shape.blocks[0].sublayers[0].other_parameters
    adapters = len(adapted) * tuning.rank * (shape.vocab_size + shape.hidden_size)
    if tuning.method == "dora":
        magnitudes = {EMBED_TOKENS: shape.hidden_size, LM_HEAD: shape.vocab_size}
        adapters += sum(magnitudes[name] for name in adapted)
    rows = min(2 - len(saved) - len(adapted), matrices) * tuning.trainable_tokens * shape.hidden_size
    frozen = matrices * shape.head_parameters + shape.other_root_parameters - in_full
    return ParamGroup(in_full + adapters + rows, frozen * compute_bytes)


def _group(shape: ModelShape, block: Block, tuning: TuningSpec, compute_bytes: int, shards: int) -> ParamGroup:
    stored = shape.quantization
    parameters = block.parameters
    quantized = 0
    for linear in block.linears:
        if stored or tuning.in_nf4(linear):
            quantized += linear.numel
        elif linear.experts > 1:
            # FSDP splits fused experts by expert, and pads their number to a multiple of `shards`.
            parameters += -linear.experts % shards * linear.in_features * linear.out_features
    if tuning.full:
        return ParamGroup(parameters, 0)
    saved = _saved_in_block(shape, block, tuning)
    trainable = saved + sum(map(tuning.adapter_parameters, block.linears))
    plain_bytes = (parameters - quantized - saved) * compute_bytes
    if stored:
        return ParamGroup(trainable, plain_bytes, unsharded_bytes=quantized * stored.bytes_per_weight)
    return ParamGroup(trainable, plain_bytes + quantized * _NF4_BYTES, keeps_dtypes=tuning.method == "qlora")


@lru_cache(maxsize=256)
def weights_of(shape: ModelShape, tuning: TuningSpec, compute_bytes: int, shards: int = 1) -> Weights:
    """Size the whole model's weights. `shards` only adds FSDP's padding."""
    root = _root(shape, tuning.in_layer(None), compute_bytes)
    frozen_vision_bytes = shape.frozen_vision_parameters * compute_bytes
    root = ParamGroup(root.trainable + shape.trainable_vision_parameters, root.frozen_bytes, frozen_vision_bytes)
    kinds = [_group(shape, block, tuning.in_layer(block.number), compute_bytes, shards) for block in shape.block_counts]
    blocks = tuple(kinds[kind] for kind in shape.block_kinds)
    total = ParamGroup(
        sum(group.trainable for group in (root, *blocks)),
        sum(group.frozen_bytes for group in (root, *blocks)),
        sum(group.unsharded_bytes for group in (root, *blocks)),
    )
    return Weights(root, blocks, total)


@lru_cache(maxsize=16)
def with_layers_apart(shape: ModelShape, numbers: frozenset[int]) -> ModelShape:
    """Give the blocks of these layers their numbers, so that each is estimated apart from those of the same size."""
    if not numbers:
        return shape
    numbered = zip(shape.layer_numbers, shape.blocks, strict=True)
    blocks = (replace(block, number=number) if number in numbers else block for number, block in numbered)
    return replace(shape, blocks=tuple(blocks))
