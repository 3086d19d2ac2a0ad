"""Build the model for training, one block at a time: load it, add adapters, quantize it, and shard it."""

import ctypes
import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from launcher.data.model.s3 import local_adapter
from launcher.planning.execution_plan import ExecutionPlan
from launcher.recipe.schema import Recipe
from launcher.support.errors import Refusal
from launcher.support.text import format_count
from launcher.training.distributed.mesh import Mesh
from launcher.training.distributed.sharding import Sharding
from launcher.training.model import adapters, structure
from launcher.training.model.loading import BlockLoader
from launcher.training.model.nf4 import quantize_weight
from launcher.training.model.optimizations import compile_block
from launcher.training.model.saved_modules import find_saved_modules, train_in_full
from launcher.training.model.source import ModelSource
from launcher.training.model.starting_adapter import StartingAdapter
from launcher.training.model.trainable_tokens import add_trainable_tokens, layers_with_trainable_tokens
from launcher.training.model.vision.encoder import ImageEncoder
from launcher.training.model.wrapper import ModelWrapper

logger = logging.getLogger(__name__)


def _allocate_cublas_workspaces(device: torch.device) -> None:
    """Multiply two small matrices on this thread and on autograd's, so that cuBLAS allocates both workspaces now.

    Otherwise they land among the first micro-batch's activations, and fragment that memory for good. FSDP's largest
    buffer then no longer fits in it, and the allocator reserves that much again.
    """
    if device.type == "cuda":
        with torch.enable_grad():
            matrix = torch.ones(8, 8, device=device, requires_grad=True)
            (matrix @ matrix).sum().backward()


def _create_network(recipe: Recipe, source: ModelSource, dtype: torch.dtype, device: torch.device) -> Any:
    """Return the model on the meta device or, if it is pre-quantized, fully loaded."""
    if not source.quantization:
        return source.meta_model(dtype)
    if recipe.tuning.method != "lora":
        raise Refusal(f"{source.name} is already quantized ({source.quantization}). It trains with tuning=lora only.")
    logger.info("%s is quantized already (%s).", source.name, source.quantization)
    try:
        return source.load_pretrained(dtype, device)
    except ImportError as error:
        advice = "need the awq extra (`pip install '.[awq]'`)"
        raise Refusal(f"Weights in {source.quantization} {advice}: {error}") from error


def _names_to_quantize(refs: Mapping[str, structure.ParameterRef], network: Any) -> set[str]:
    layers, experts = adapters.find_projections(network)
    linear_weights = [f"{layer}.weight" for layer in layers]
    return {*experts, *(name for name in linear_weights if isinstance(refs[name].module, nn.Linear))}


def _names_to_read_by_shard(
    refs: Mapping[str, structure.ParameterRef], network: Any, recipe: Recipe, token_ids: Sequence[int]
) -> set[str]:
    """Return the weights for which a sharded rank has to read only its own rows."""
    names = {name for name, ref in refs.items() if isinstance(ref.get(), nn.Parameter)}
    uses_dora = recipe.tuning.method == "dora"
    if uses_dora:  # Its magnitudes are the norms of a linear layer's rows, but of other layers' columns.
        names = {name for name in names if isinstance(refs[name].module, nn.Linear) or refs[name].get().ndim != 2}
    if uses_dora or token_ids or recipe.model.special_tokens or recipe.model.adapter:
        layers = [layer for _, layer in structure.vocabulary_layers(network).values()]
        names = {name for name in names if refs[name].module not in layers}
    return names


def _move_buffers(module: nn.Module, device: torch.device) -> None:
    for child in module.modules():
        for name, buffer in child.named_buffers(recurse=False):
            setattr(child, name, buffer.to(device))


def _trim_host_memory() -> None:
    """Return freed memory to the OS. glibc keeps what lies between live tensors, which adds up to most of the model."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _prepare_vocabulary_layers(network: Any, recipe: Recipe, token_ids: Sequence[int], device: torch.device) -> None:
    """Give the loaded embeddings and LM head their adapters and trainable tokens, and untie them if need be."""
    tuning = recipe.tuning
    with_rows = layers_with_trainable_tokens(tuning, tied=structure.is_tied(network))
    # LoRA leaves the weight frozen.
    if tuning.saved_vocabulary_layers and tuning.unties_head(local_adapter(recipe.model.adapter)):
        structure.untie_head(network)
    for name, layer in structure.vocabulary_layers(network).values():
        adapters.initialize_adapters(layer, name, recipe.run.seed, device)
    add_trainable_tokens(network, with_rows, token_ids)


def _load_frozen_vision(network: Any, encoder: ImageEncoder, source: ModelSource, plan: ExecutionPlan) -> None:
    """Load the vision weights that do not train, whole and in the compute dtype. FSDP leaves them alone."""
    refs = {name: ref for name, ref in structure.parameter_refs(network).items() if encoder.is_frozen(name)}
    refs = {name: ref for name, ref in refs.items() if isinstance(ref.get(), nn.Parameter)}
    tensors = source.read(list(refs), getattr(torch, plan.dtype))
    structure.assign_tensors(refs, {name: each.to(encoder.device) for name, each in tensors.items()}, source.name)


def _give_idefics3_a_device(network: Any, device: torch.device) -> None:
    """Idefics3 moves its embeddings to the device of its first weight. That is the tower's, loaded or not."""
    if network.config.model_type in ("idefics3", "smolvlm") and network.device.type == "meta":
        first = next(iter(structure.parameter_refs(network).values()))
        first.set(nn.Parameter(torch.empty(0, dtype=first.get().dtype, device=device), requires_grad=False))


def build_model(
    recipe: Recipe,
    plan: ExecutionPlan,
    mesh: Mesh,
    source: ModelSource,
    token_ids: Sequence[int] = (),
    *,
    frozen: bool = False,
) -> tuple[ModelWrapper, Sharding]:
    """Load and shard a model. A `frozen` one is only for inference: it gets no adapters, and nothing in it trains.

    `token_ids` are the tokens whose embeddings are trained beside the adapters.
    """
    tuning = recipe.tuning
    device = mesh.device
    _allocate_cublas_workspaces(device)
    # Trainable weights stay in float32, because small updates round to nothing in bfloat16.
    dtype = getattr(torch, plan.dtype) if tuning.uses_adapters or frozen else torch.float32
    network = _create_network(recipe, source, dtype, device)
    total = sum(weight.numel() for weight in source.meta_model(dtype).parameters())
    blocks = structure.decoder_blocks(network)
    encoder = None
    if source.with_images:
        train_vision = "none" if frozen else tuning.train_vision
        encoder = ImageEncoder(network, source.tokenizer_files, train_vision, getattr(torch, plan.dtype), device)
        if not source.quantization:
            _load_frozen_vision(network, encoder, source, plan)
    else:
        _give_idefics3_a_device(network, device)
    unused = {weight for name, weight in network.named_parameters() if not (encoder and encoder.trains(name))}
    unused -= structure.text_parameters(network)
    refs = {name: ref for name, ref in structure.parameter_refs(network).items() if ref.get() not in unused}
    saved_modules = [] if frozen else find_saved_modules(network, tuning)
    if encoder and tuning.uses_adapters:
        saved_modules += encoder.trained_modules
    to_quantize = _names_to_quantize(refs, network) if tuning.method == "qlora" else set()
    to_quantize = {name for name in to_quantize if not structure.is_within(name, saved_modules)}
    by_shard = _names_to_read_by_shard(refs, network, recipe, token_ids) if plan.shard_size > 1 else set()
    if not mesh.builds_together:  # Quantizing a weight takes the other ranks' rows too.
        by_shard -= to_quantize
    saved_by_block = structure.names_by_block(saved_modules, blocks)
    starting_adapter = StartingAdapter(recipe.model) if recipe.model.adapter else None
    if starting_adapter and encoder:
        starting_adapter.rename_for_images(network)
    for weight in unused:  # They stay on the meta device, unless they are a frozen tower's that the job needs.
        weight.requires_grad_(False)
    if frozen:
        network.requires_grad_(False)
    elif tuning.uses_adapters:
        adapters.add_adapters(network, adapters.lora_config(network, tuning))
    model = ModelWrapper(network, plan, recipe.training, mesh, encoder)
    if recipe.training.compile and not model.packs:
        logger.warning("recipes.training.compile has no effect on a model that cannot be packed.")
    if plan.tiled_mlp and not frozen and not model.tiling.has_mlps:
        raise Refusal(
            f"recipes.training.tiled_mlp: the MLP of {source.name} is of no kind that can be tiled. Remove it."
        )
    sharding = Sharding(model, mesh, plan)
    names_by_block = structure.names_by_block(refs, blocks)
    own_rows = {name: mesh.own_rows(len(refs[name].get())) for name in by_shard if not source.quantization}
    loader = BlockLoader(source, dtype, device, own_rows, on_host=to_quantize)
    loaded = None if source.quantization else loader.load(list(names_by_block.values()))
    for block_name, names in names_by_block.items():
        if loaded:
            structure.assign_tensors({name: refs[name] for name in names}, next(loaded), source.name)
        if block_name != structure.OUTSIDE_BLOCKS:
            block = blocks[block_name]
            adapters.initialize_adapters(block, block_name, recipe.run.seed, device)
            train_in_full(network, saved_by_block.get(block_name, []), dtype)
            for name in names:
                if name in to_quantize:
                    quantize_weight(block, refs[name], partial(loader.upload, name, mesh))
            if recipe.training.compile and model.packs and not frozen:
                compile_block(block)
            sharding.shard(block, keep_dtypes=tuning.method == "qlora")
            _trim_host_memory()
    if tuning.uses_adapters and not frozen:
        _prepare_vocabulary_layers(network, recipe, token_ids, device)
        train_in_full(network, saved_by_block.get(structure.OUTSIDE_BLOCKS, []), dtype)
    if starting_adapter:
        starting_adapter.load_vocabulary_rows(network)
    model.disable([])  # The adapters' layers are new since the wrapper applied the recipe's choices.
    _move_buffers(network, device)
    sharding.shard(model, ignored=unused)
    sharding.prefetch_in_order(blocks.values())
    if starting_adapter:
        starting_adapter.load_weights(network, mesh)
    if plan.activation_checkpointing:
        model.enable_activation_checkpointing(plan.checkpointed_layers)
    trainable = sum(weight.numel() for weight in model.trainable_parameters().values())
    suffix = "" if frozen else f", {format_count(trainable)} trainable"
    logger.info("%s: %s parameters%s", source.name, format_count(total), suffix)
    return model, sharding
