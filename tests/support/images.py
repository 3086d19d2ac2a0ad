"""Drawn pictures, records about them, and a tiny tokenizer and image processor for each vision-language family."""

import io
import json
import random
from importlib.util import find_spec
from pathlib import Path

from PIL import Image, ImageDraw

COLORS = ("red", "green", "blue", "yellow")
SHAPES = ("circle", "square", "triangle")
_TRL_TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
_LLAMA_VISION_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|start_header_id|>{{ message['role'] }}<|end_header_id|>\n\n"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}{% for part in message['content'] %}"
    "{{ '<|image|>' if part['type'] == 'image' else part['text'] }}{% endfor %}{% endif %}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
_TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
# By model_type. `tokens` are the pad, BOS and EOS tokens and then the others. `ids` are the config's keys for tokens.
FAMILIES = {
    "idefics3": {  # Tiles of 16 pixels, with 4 tokens each: patch_size=4 and scale_factor=2. At most 2 x 2, plus 1.
        "template": "smolvlm.jinja",
        "tokens": [
            "<|im_end|>",
            "<|im_start|>",
            "<end_of_utterance>",
            "<fake_token_around_image>",
            "<global-img>",
            *_TILES,
        ],
        "ids": {"image_token_id": "<image>"},
        "image_processor": {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
        "processor": {"image_seq_len": 4},
        "classes": ("Idefics3ImageProcessor", "Idefics3Processor"),
    },
    "qwen3_5": {  # One token for 8 x 8 pixels: patch_size=4 and spatial_merge_size=2. From 4 to 24 tokens.
        "template": "qwen3_5_nothink.jinja",
        "tokens": ["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        "ids": {
            "image_token_id": "<|image_pad|>",
            "video_token_id": "<|video_pad|>",
            "vision_start_token_id": "<|vision_start|>",
            "vision_end_token_id": "<|vision_end|>",
        },
        "image_processor": {"patch_size": 4, "merge_size": 2, "size": {"shortest_edge": 256, "longest_edge": 1536}},
        "classes": ("Qwen2VLImageProcessor", "Qwen3VLProcessor"),
    },
    "gemma4": {  # Up to 70 tokens, the least that transformers allows: patch_size=4 and pooling_kernel_size=2.
        "template": "gemma4.jinja",
        "tokens": ["<pad>", "<bos>", "<eos>", "<|turn>", "<turn|>", "<|channel>", "<channel|>"],
        "ids": {
            "image_token_id": "<|image|>",
            "boi_token_id": "<|image>",
            "eoi_token_id": "<image|>",
            "video_token_id": "<|video|>",
            "audio_token_id": "<|audio|>",
            "boa_token_id": "<|audio>",
            "eoa_token_index": "<audio|>",
        },
        "image_processor": {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70},
        "classes": ("Gemma4ImageProcessor", "Gemma4Processor"),
    },
    "mllama": {  # Up to 4 tiles of 16 pixels.
        "template": None,
        "tokens": [
            "<|finetune_right_pad_id|>",
            "<|begin_of_text|>",
            "<|eot_id|>",
            "<|start_header_id|>",
            "<|end_header_id|>",
        ],
        "ids": {"image_token_index": "<|image|>"},
        "image_processor": {"size": {"height": 16, "width": 16}, "max_image_tiles": 4},
        "classes": ("MllamaImageProcessor", "MllamaProcessor"),
    },
}
FAMILIES["qwen3_5_moe"] = FAMILIES["qwen3_5"]


def vision_tokenizer(model_type):
    """One token for each byte, after the family's special tokens. It has the family's chat template."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    family = FAMILIES[model_type]
    special = [*family["tokens"], *family["ids"].values()]
    vocabulary = {token: index for index, token in enumerate(special + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocabulary, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(special)
    template = (_TRL_TEMPLATES / family["template"]).read_text() if family["template"] else _LLAMA_VISION_TEMPLATE
    named = {key.rpartition("_")[0]: token for key, token in family["ids"].items()}
    pad, bos, eos = special[:3]
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token=pad,
        bos_token=bos,
        eos_token=eos,
        chat_template=template,
        extra_special_tokens=named,
    )


def save_processor(folder, model_type, **image_settings):
    """Save a family's tokenizer and image processor. Returns the config's token ids, and `vocab_size` for its text."""
    family = FAMILIES[model_type]
    tokenizer = vision_tokenizer(model_type)
    tokenizer.save_pretrained(folder)
    image_class, processor_class = family["classes"]
    names = {"image_processor_type": image_class, "processor_class": processor_class}
    (folder / "preprocessor_config.json").write_text(json.dumps(names | family["image_processor"] | image_settings))
    (folder / "processor_config.json").write_text(
        json.dumps({"processor_class": processor_class} | family.get("processor", {}))
    )
    ids = {key: tokenizer.convert_tokens_to_ids(token) for key, token in family["ids"].items()}
    return ids | {"vocab_size": len(tokenizer)}


def save_without_weights(folder, model_type, **image_settings):
    """Save all that the data needs of a vision-language model."""
    ids = save_processor(folder, model_type, **image_settings)
    config = {"model_type": model_type, "text_config": {"vocab_size": ids.pop("vocab_size")}, **ids}
    (folder / "config.json").write_text(json.dumps(config | {"vision_config": {"patch_size": 4}}))
    return folder


def draw(seed, size=(48, 32)):
    """Return a picture of one shape, with its color and its name. Each seed gives another picture."""
    generator = random.Random(seed)
    color, shape = generator.choice(COLORS), generator.choice(SHAPES)
    image = Image.new("RGB", size, tuple(generator.randrange(200, 256) for _ in range(3)))
    side = max(1, min(size) * 2 // 3)
    left, top = (generator.randint(0, each - side) for each in size)
    right, bottom = left + side, top + side
    canvas = ImageDraw.Draw(image)
    if shape == "triangle":
        canvas.polygon([(left, bottom), (right, bottom), (left + side // 2, top)], color)
    else:
        (canvas.ellipse if shape == "circle" else canvas.rectangle)((left, top, right, bottom), color)
    return image, color, shape


def encoded(image, image_format="PNG", **options):
    content = io.BytesIO()
    image.save(content, image_format, **options)
    return content.getvalue()


def image_chats(folder, pictures, sizes=((48, 32), (24, 40), (32, 32))):
    """Draw pictures into `folder/pictures`, and return two questions about each, for a data file in `folder`."""
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    records = []
    for number in range(pictures):
        image, color, shape = draw(number, sizes[number % len(sizes)])
        image.save(folder / (path := f"pictures/{number}.png"))
        for question, answer in (("Which color?", color), ("Which shape is it?", shape)):
            turns = [{"role": "user", "content": f"<image>{question}"}, {"role": "assistant", "content": answer}]
            records.append({"messages": turns, "images": [path]})
    return records
