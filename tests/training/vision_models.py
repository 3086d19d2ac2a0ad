"""A tiny random model of each vision-language family, data for it, and its loss in plain transformers."""

import io

import numpy as np
import torch
from peft import PeftModel
from PIL import Image
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageTextToText
from transformers.models.mllama import processing_mllama

from launcher.data.images.store import image_bytes
from launcher.training.optimizer import Optimizer
from tests.support.images import image_chats, save_processor
from tests.training.architectures import GEMMA, GEMMA_TOWER, NEWER, TEXT, TOWER, WITH_TOWERS

_GEMMA_TOWER = GEMMA_TOWER | {"patch_size": 4, "pooling_kernel_size": 2, "position_embedding_size": 64}
_QWEN_TOWER = WITH_TOWERS["qwen3_5"][2] | {"patch_size": 4}
# All eight values of a head rotate, so that time, height and width each have some.
_MROPE = {"rope_parameters": {"rope_theta": 10.0, "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]}}
MODELS = {
    "idefics3": (
        "idefics3",
        TEXT | {"model_type": "llama"},
        TOWER | {"num_attention_heads": 2, "image_size": 16, "patch_size": 4},
    ),
    "qwen3_5": ("qwen3_5", WITH_TOWERS["qwen3_5"][1] | _MROPE, _QWEN_TOWER),
    # A picture has up to 70 tokens, so the window of 16 hides part of it.
    "gemma4": (
        "gemma4",
        GEMMA | {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0},
        _GEMMA_TOWER,
    ),
    "gemma4_per_layer": (
        "gemma4",
        GEMMA | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8},
        _GEMMA_TOWER | {"use_clipped_linears": True, "standardize": True},
    ),
    "mllama": ("mllama", WITH_TOWERS["mllama"][1], WITH_TOWERS["mllama"][2] | {"image_size": 16, "patch_size": 8}),
    "qwen3_5_moe": ("qwen3_5_moe", NEWER["qwen3_5_moe"][1] | _MROPE, _QWEN_TOWER),
}


def save_vision_model(name, folder):
    model_type, text, vision = MODELS[name]
    ids = save_processor(folder, model_type)
    size = ids.pop("vocab_size")
    text = text | {key: size for key in ("vocab_size", "vocab_size_per_layer_input") if key in text}
    config = AutoConfig.for_model(
        model_type, text_config=text, vision_config=vision | {"initializer_range": 0.2}, **ids
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    for key, weight in model.named_parameters():
        if key.endswith("_gate"):  # Llama 3.2's start at zero, which would hide the pictures.
            weight.data.fill_(0.7)
    model.save_pretrained(folder, save_original_format=model_type != "qwen3_5_moe")
    return folder


def _chat(*contents, images=()):
    turns = [{"role": ("user", "assistant")[at % 2], "content": content} for at, content in enumerate(contents)]
    return {"messages": turns, "images": [f"pictures/{number}.png" for number in images]}


def mixed_chats(folder):
    """Two questions about each of two pictures of one size, then several pictures in a chat, and then text alone."""
    records = image_chats(folder, 4, sizes=((48, 32), (48, 32), (16, 40), (32, 32)))[:4]
    return [
        *records,
        _chat("Compare <image><image> please", "They differ", images=(0, 2)),
        _chat("Look: <image>Is it red?", "No", "And <image>?", "Yes, it is", images=(3, 1)),
        _chat("What is 2+2?", "It is 4"),
        _chat("What is 2+30?", "It is 32"),
    ]


def load_plain_vision(folder, base=None):
    model = AutoModelForImageTextToText.from_pretrained(
        base or folder, dtype=torch.float32, attn_implementation="eager"
    )
    return PeftModel.from_pretrained(model, folder) if base else model


def plain_inputs(model, folder, sequence):
    """What transformers' processor gives for a sequence: all of its pictures in one call, and their masks."""
    ids = torch.tensor(sequence.ids.tolist())[None]
    if not sequence.images:
        return {"input_ids": ids}
    pictures = [Image.open(io.BytesIO(image_bytes(span.digest))) for span in sequence.images]
    inputs = dict(AutoImageProcessor.from_pretrained(folder)([pictures], return_tensors="pt"))
    inputs.pop("num_soft_tokens_per_image", None)
    config = model.config
    if config.model_type == "mllama":
        spans = processing_mllama.get_cross_attention_token_mask(ids[0].tolist(), config.image_token_index)
        tiles = np.asarray(inputs.pop("num_tiles")).tolist()
        mask = processing_mllama.convert_sparse_cross_attention_mask_to_dense([spans], tiles, 4, ids.shape[1])
        inputs["cross_attention_mask"] = torch.from_numpy(mask)
    elif config.model_type != "idefics3":
        inputs["mm_token_type_ids"] = (ids == config.image_token_id).long()
    return {"input_ids": ids, **inputs}


def plain_log_probs(model, folder, sequence):
    """The log-probability of each of a sequence's labels."""
    inputs = plain_inputs(model, folder, sequence)
    log_probs = model(**inputs, use_cache=False).logits[0, :-1].log_softmax(dim=-1)
    return log_probs.gather(1, inputs["input_ids"][0, 1:, None])[torch.tensor(sequence.loss_mask[1:].tolist()), 0]


def plain_image_loss(model, folder, examples):
    """The mean over all labels, one whole example at a time."""
    sequences = [examples[index].sequences[0] for index in range(len(examples))]
    return -torch.cat([plain_log_probs(model, folder, sequence) for sequence in sequences]).mean()


def save_first_gradients(path, rank):
    """Run in a worker: save the whole gradients of the first step."""
    step = Optimizer.step

    def saving(self, *arguments):
        if not self.updates:
            grads = {name: weight.grad for name, weight in self.parameters.items()}
            whole = {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in grads.items()}
            if rank == 0:
                torch.save(whole, path)
        step(self, *arguments)

    Optimizer.step = saving
