"""Pictures as tokens: each family against its own processor in transformers, and what the placeholders obey."""

import base64
from pathlib import Path

import numpy as np
import pytest

from launcher.data.examples import DataProfile, image_digests
from launcher.data.formats.prompts import Prompt
from launcher.data.images.store import add_image
from launcher.data.prefixes import common_prefix
from launcher.data.prepare import examine
from launcher.data.tokenization.chat_template import load_template
from launcher.data.tokenization.images import load_image_processor
from launcher.data.tokenization.rendering import render_prompt_with_images
from launcher.data.tokenization.tokenizer import TokenizerFiles
from launcher.support.errors import Refusal
from launcher.support.files import read_json, write_json
from tests.data.support import TRL_TEMPLATES, assistant, call, result, system, user
from tests.support.helpers import write_jsonl
from tests.support.images import draw, encoded, image_chats, save_without_weights
from tests.support.tiny import chats

FAMILIES = ["idefics3", "qwen3_5", "gemma4", "mllama"]
SIZES = [(48, 32), (17, 61), (16, 16), (5, 3), (200, 9), (1, 1)]


def own_processor(family, folder, image_processor=None):
    """The family's processor. Two of them ask for a video processor, which needs torchvision and is not used."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    images = image_processor or transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    saved = read_json(Path(folder) / "processor_config.json")
    options = {name: value for name, value in saved.items() if name != "processor_class"}
    options |= {"video_processor": None} if family in ("qwen3_5", "gemma4") else {}
    options |= {"feature_extractor": None} if family == "gemma4" else {}

    class WithoutVideo(getattr(transformers, saved["processor_class"])):
        def check_argument_for_proper_class(self, *_):
            pass

    return WithoutVideo(image_processor=images, tokenizer=tokenizer, chat_template=tokenizer.chat_template, **options)


def own_ids(processor, messages, images, *, prompt=False):
    text = processor.apply_chat_template(messages, add_generation_prompt=prompt)
    return list(processor(text=[text], images=[images], add_special_tokens=False)["input_ids"][0])


def text(words):
    return {"type": "text", "text": words}


def saved(folder, *images):
    for number, image in enumerate(images):
        image.save(folder / f"{number}.png")
    return [f"{number}.png" for number in range(len(images))]


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_and_pixels_are_those_of_the_familys_processor(configure, vision_model, tmp_path, family):
    images = [draw(seed, size)[0] for seed, size in enumerate(SIZES)]
    image = {"type": "image"}
    question = [user([image, text("Compare with "), image, image, text(" please")]), assistant([text("Alike")])]
    question += [user([text("And"), image, image, image])]
    messages = [*question, assistant([text("No")])]
    records = [{"messages": messages, "images": saved(tmp_path, *images)}]
    config = configure(records, model=vision_model(family))
    theirs = own_processor(family, vision_model(family))
    ours = load_image_processor(TokenizerFiles.of(config))

    sequence = examine(config).train.examples[-1].sequences[0]
    assert sequence.ids.tolist() == own_ids(theirs, messages, images)[: len(sequence.ids)]
    assert TokenizerFiles.of(config).load().decode(sequence.ids[sequence.loss_mask].tolist()).count("No") == 1
    is_in_span = np.zeros(len(sequence.ids), bool)
    for span, picture in zip(sequence.images, images, strict=True):
        is_in_span[span.start : span.stop] = True
        expected = theirs.image_processor([[picture]], return_tensors="np")
        assert ours.pixels(span.digest).keys() == expected.keys()
        assert all(np.array_equal(value, expected[name]) for name, value in ours.pixels(span.digest).items())
    assert is_in_span[sequence.ids == ours.image_token_id].all()
    assert not sequence.loss_mask[is_in_span].any()

    example = examine(configure(records, model=vision_model(family), technique="rlvr")).train.examples[0]
    assert example.sequences[0].ids.tolist() == own_ids(theirs, question, images, prompt=True)
    rendered = render_prompt_with_images(Prompt.of(example), load_template(TokenizerFiles.of(config)))
    assert rendered == (example.sequences[0].ids.tolist(), example.sequences[0].images)


@pytest.mark.parametrize(
    ("family", "settings", "limit", "most"),
    [
        ("idefics3", {"size": {"longest_edge": 64}}, 4, 4),
        ("idefics3", {"size": {"longest_edge": 64}}, 19, 4),
        ("idefics3", {"size": {"longest_edge": 64}}, 45, 40),
        ("idefics3", {}, 1000, 20),
        ("qwen3_5", {}, 4, 4),
        ("qwen3_5", {}, 9, 9),
        ("gemma4", {"max_soft_tokens": 280}, 200, 140),
    ],
)
def test_image_max_tokens_bounds_every_shape(configure, saved_tokenizer, tmp_path, family, settings, limit, most):
    folder = save_without_weights(tmp_path / "model", family, **settings)
    processor = load_image_processor(TokenizerFiles.of(configure(None, model=str(folder), image_max_tokens=limit)))
    counts = []
    for size in [*SIZES, (300, 300), (3000, 2), (3, 900)]:
        digest = add_image(encoded(draw(0, size)[0]))
        counts.append(processor.token_ids(digest).count(processor.image_token_id))
        pixels = processor.pixels(digest)
        if family == "idefics3":
            assert counts[-1] == 4 * pixels["pixel_values"].shape[1]
        else:
            assert counts[-1] == pixels.get("num_soft_tokens_per_image", len(pixels["pixel_values"]) // 4)
    assert max(counts) == most


@pytest.mark.parametrize(("family", "least"), [("idefics3", 4), ("gemma4", 70)])
def test_too_few_image_tokens_are_refused(refusal, vision_model, tmp_path, family, least):
    said = refusal(image_chats(tmp_path, 1), model=vision_model(family), image_max_tokens=3)
    assert "image_max_tokens=3" in said
    assert f"at least {least} tokens" in said


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"vision_config": None, "model_type": "llama"}, "(llama) has no vision tower"),
        ({"model_type": "mistral3"}, "(mistral3) is not supported with pictures"),
        ({"model_type": "llama4"}, "without torchvision"),
    ],
)
def test_a_model_that_takes_no_pictures_is_refused_by_name(refusal, saved_tokenizer, tmp_path, changes, expected):
    folder = save_without_weights(tmp_path / "model", "mllama")
    write_json(folder / "config.json", read_json(folder / "config.json") | changes)
    assert expected in refusal(image_chats(tmp_path, 1), model=str(folder))


def test_only_the_same_picture_makes_a_common_prefix(configure, vision_model, tmp_path):
    report = examine(configure(image_chats(tmp_path, 2, sizes=[(32, 32)]), model=vision_model("qwen3_5")))
    first, same_picture, other_picture, _ = (example.sequences[0] for example in report.train.examples)
    span = first.images[0]
    assert np.array_equal(first.ids[: span.stop], other_picture.ids[: span.stop])
    assert common_prefix(first.keys, same_picture.keys) > span.stop
    assert first.keys[span.start] != other_picture.keys[span.start]
    assert np.array_equal(first.keys[span.stop :], first.ids[span.stop :])


def test_the_same_words_about_another_picture_are_no_duplicate(configure, vision_model, tmp_path):
    paths = saved(tmp_path, draw(0)[0], draw(1)[0])
    one, two = ({"question": "What?", "answer": "A", "image": path} for path in paths)
    report = examine(configure([one, one], [two], model=vision_model("idefics3")))
    assert (report.duplicates, report.overlap(by_prompt=True)) == (1, 0)
    assert examine(configure([one, two], model=vision_model("idefics3"))).duplicates == 0


def test_truncation_never_cuts_through_a_picture(configure, vision_model, tmp_path):
    turns = [user("<image>A?"), assistant("One"), user("<image>B?"), assistant("Two")]
    records = [{"messages": turns, "images": saved(tmp_path, draw(0)[0], draw(1)[0])}]
    options = {"model": vision_model("idefics3"), "max_lost": 1}
    whole = examine(configure(records, **options)).train.examples[0].sequences[0]
    first, second = whole.images
    for max_length in (second.start + 1, second.stop - 1, second.stop):
        cut = examine(configure(records, max_length=max_length, **options)).train.examples[0].sequences[0]
        assert cut.images == (first,)
        assert len(cut.ids) < second.start
    with pytest.raises(Refusal, match="the prompt fills"):
        examine(configure(records, max_length=first.stop - 1, **options))


@pytest.mark.parametrize(("family", "token"), [("idefics3", "<image>"), ("qwen3_5", "<|image_pad|>")])
def test_an_image_token_in_a_users_text_stays_text(configure, vision_model, tmp_path, family, token):
    image = {"type": "image", "path": saved(tmp_path, draw(0)[0])[0]}
    records = [
        {"messages": [user([text(f"Is {token} a tag?"), image]), assistant(f"{token} is")]},
        {"messages": [user(f"Is {token} a tag?"), assistant(f"{token} is")]},
    ]
    config = configure(records, model=vision_model(family))
    files = TokenizerFiles.of(config)
    for example, pictures in zip(examine(config).train.examples, (1, 0), strict=True):
        sequence = example.sequences[0]
        assert len(sequence.images) == pictures
        is_spelled_out = bool(pictures) or token == "<image>"
        assert (load_image_processor(files).image_token_id not in sequence.keys) == is_spelled_out
        assert f"Is {token} a tag?" in files.load().decode(sequence.ids.tolist())
        assert f"{token} is" in files.load().decode(sequence.ids[sequence.loss_mask].tolist())


@pytest.mark.parametrize("technique", ["sft", "rlvr"])
@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "mllama"])
def test_text_alone_has_the_tokens_of_the_models_tokenizer(configure, vision_model, family, technique):
    question = "Are <image>, <|image|> and <|image_pad|> tags?"
    config = configure([{"prompt": [user(question)], "answer": "1"}], model=vision_model(family), technique=technique)
    ids = examine(config).train.examples[0].sequences[0].ids.tolist()
    assert str(TokenizerFiles.of(config).load().ids(question))[1:-1] in str(ids)


def test_a_pair_shares_its_pictures_unless_the_rejected_side_has_its_own(configure, vision_model, tmp_path):
    one, two = saved(tmp_path, draw(0, (32, 32))[0], draw(1, (32, 32))[0])
    pair = {"prompt": "<image>What?", "chosen": "A", "rejected": "B", "images": [one]}
    records = [
        pair,
        {"prompt": "Hi", "chosen": "A", "rejected": "B"},
        pair | {"rejected": "A", "rejected_images": [two]},
    ]
    examples = examine(configure(records, model=vision_model("qwen3_5"), technique="dpo")).train.examples
    assert [len({side.images for side in example.sequences}) for example in examples] == [1, 1, 2]
    images = DataProfile.of(examples).images
    assert (images.count, images.distinct, images.tokens, images.examples) == (3, 2, 3 * 16, 2)


def test_the_profile_follows_held_out_and_repeated_examples(configure, vision_model, tmp_path):
    sources = [
        write_jsonl(tmp_path / "a.jsonl", chats(20)),
        write_jsonl(tmp_path / "b.jsonl", image_chats(tmp_path, 4)),
    ]
    report = examine(configure(sources, model=vision_model("qwen3_5"), weights=[1, 1], val_fraction=0.25))
    for examples in (report.train.examples, report.val.examples):
        spans = [span for example in examples for span in example.sequences[0].images]
        images = DataProfile.of(examples).images
        assert (images.count, images.tokens) == (len(spans), sum(span.stop - span.start for span in spans))
        assert image_digests(examples) == sorted({span.digest for span in spans})


def test_templates_that_take_only_parts_or_no_parts_get_the_picture(report, vision_model, tmp_path):
    image = {"type": "image", "image": saved(tmp_path, draw(0)[0])[0]}
    turns = [
        system("Be brief"),
        user("Look"),
        assistant("", tool_calls=[call("Oslo")]),
        result([image]),
        assistant("Snow"),
    ]
    with_tools = report([{"messages": turns}], model=vision_model("idefics3"))["texts"][-1]
    assert "Be brief" in with_tools
    assert "<tool_response>\n<fake_token_around_image>" in with_tools

    template = (TRL_TEMPLATES / "qwen2_5.jinja").read_text()
    plain = report(image_chats(tmp_path, 1), model=vision_model("qwen3_5"), template=template)
    assert "user\n<|vision_start|>" + "<|image_pad|>" * 24 + "<|vision_end|>Which color?" in plain["texts"][0]
    assert "has no place for an image part" in plain["said"]


@pytest.mark.parametrize("spelling", ["trl", "base64", "input_image", "anthropic", "search_result"])
def test_a_tools_result_may_hold_a_picture(configure, vision_model, tmp_path, spelling):
    content = encoded(draw(0)[0])
    data = base64.b64encode(content).decode()
    part = {
        "trl": {"type": "image", "text": None},
        "base64": {"type": "image", "base64": data},
        "input_image": {"type": "input_image", "image_url": f"data:image/png;base64,{data}"},
        "anthropic": {
            "type": "tool_result",
            "content": [{"type": "image", "source": {"type": "base64", "data": data}}],
        },
        "search_result": {"type": "image", "url": "https://example.com/cat.png"},
    }[spelling]
    asks = {"role": "assistant", "tool_calls": [{"function": {"name": "screenshot", "arguments": "{}"}}]}
    turns = [user("Look"), asks, {"role": "tool", "content": [part]}, assistant("A shape")]
    config = configure(
        [{"messages": turns, "images": [data] if spelling == "trl" else None}], model=vision_model("qwen3_5")
    )
    (sequence,) = examine(config).train.examples[0].sequences
    decode = TokenizerFiles.of(config).load().decode
    if spelling == "search_result":
        assert not sequence.images
        assert "cat.png" in decode(sequence.ids.tolist())
    else:
        (span,) = sequence.images
        assert span.digest == add_image(content)
        assert decode(sequence.ids[: span.start].tolist()).endswith("<tool_response>\n<|vision_start|>")
