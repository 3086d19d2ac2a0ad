"""Pictures in each tool's format and from each kind of source, bad ones, and pictures as a run's inputs."""

import base64
import gzip
import hashlib
import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from launcher.backends.inputs import image_folders, local_inputs
from launcher.backends.serverless.data import convert_split
from launcher.data import checking, image_inputs
from launcher.data.cache import content_hash, stable_hash
from launcher.data.evaluation import EvaluationData
from launcher.data.files.image_search import may_have_images
from launcher.data.files.listing import DataFile
from launcher.data.fingerprints import data_fingerprint
from launcher.data.formats.prompts import Prompt
from launcher.data.images import urls
from launcher.data.images.store import add_image, image_path, image_size, load_image
from launcher.data.images.thumbnails import open_thumbnail
from launcher.data.preflight import check_before_launch
from launcher.data.prepare import examine
from launcher.support.aws import aws_client
from launcher.support.errors import Refusal
from launcher.support.store import split_uri
from tests.data.support import assistant, user
from tests.support.helpers import write_jsonl
from tests.support.hub import HubHandler, serving
from tests.support.images import draw, encoded, image_chats
from tests.support.tiny import chats

A, B = (encoded(draw(seed)[0]) for seed in (0, 1))
DIGESTS = [hashlib.sha256(each).hexdigest() for each in (A, B)]
A64, B64 = (base64.b64encode(each).decode() for each in (A, B))
PATHS = ["a.png", "more/b.png"]
QUESTION = {"type": "text", "text": "Same?"}
TAGGED = [user("<image><image>Same?"), assistant("No")]


def with_parts(*parts, **columns):
    return {"messages": [user([*parts, QUESTION]), assistant("No")], **columns}


def bedrock_image(source):
    return {"image": {"format": "png", "source": source}}


FORMATS = {
    "llama_factory": {"messages": TAGGED, "images": PATHS},
    "llama_factory_alpaca": {"instruction": "<image><image>Same?", "input": "", "output": "No", "images": PATHS},
    "ms_swift_without_tags": {"query": "Same?", "response": "No", "images": ["a.png", B64]},
    "llava": {
        "image": PATHS,
        "conversations": [{"from": "human", "value": "<image><image>Same?"}, {"from": "gpt", "value": "No"}],
    },
    "trl": with_parts({"type": "image", "text": None}, {"type": "image"}, images=PATHS),
    "trl_by_index": with_parts({"type": "image", "index": 1}, {"type": "image", "index": 0}, images=PATHS[::-1]),
    "trl_own_and_listed": with_parts({"type": "image", "image": "a.png"}, {"type": "image"}, image=PATHS[1]),
    "axolotl": with_parts({"type": "image", "path": "a.png"}, {"type": "image", "base64": B64}),
    "openai": with_parts(
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{A64}", "detail": "low"}},
        {"type": "input_image", "image_url": PATHS[1]},
    ),
    "anthropic": with_parts(*({"type": "image", "source": {"type": "base64", "data": each}} for each in (A64, B64))),
    "bedrock": with_parts(bedrock_image({"bytes": A64}), bedrock_image({"s3Location": {"uri": PATHS[1]}})),
    "verl": {"prompt": TAGGED[:1], "answer": "No", "images": [{"image": "a.png"}, {"bytes": B64, "path": "gone.png"}]},
    "pandas_on_windows": {"messages": TAGGED, "images": str([".\\a.png", "more\\b.png"])},
    "json_in_cells": {"messages": json.dumps(TAGGED), "images": json.dumps(PATHS)},
}


@pytest.fixture(autouse=True)
def pictures(tmp_path):
    (tmp_path / "more").mkdir()
    for path, content in zip(PATHS, (A, B), strict=True):
        (tmp_path / path).write_bytes(content)


@pytest.fixture
def configure(configure, vision_model):
    return lambda *arguments, **options: configure(*arguments, **{"model": vision_model("qwen3_5")} | options)


@pytest.fixture
def first(configure):
    return lambda *arguments, **options: examine(configure(*arguments, **options)).train.examples[0]


def digests(example, side=0):
    return [span.digest for span in example.sequences[side].images]


def on_cluster(config, kind="slurm"):
    return config.model_copy(update={"cluster": config.cluster.model_copy(update={"type": kind})})


@pytest.mark.parametrize("technique", ["sft", "rlvr"])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_example(first, name, technique):
    expected = first([FORMATS["llama_factory"]], technique=technique)
    example = first([FORMATS[name]], technique=technique)
    assert digests(example) == DIGESTS
    assert example.sequences[0].ids.tolist() == expected.sequences[0].ids.tolist()


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [user([{"type": "image"}] * 2)], "chosen": [assistant("A")], "rejected": [assistant("B")]},
        {"messages": TAGGED, "rejected_response": "Yes"},
        {"chosen": TAGGED, "rejected": [TAGGED[0], assistant("Yes")]},
    ],
)
def test_both_sides_of_a_pair_get_the_pictures(first, record):
    example = first([record | {"images": PATHS}], technique="dpo")
    assert digests(example, 0) == digests(example, 1) == DIGESTS


def test_evaluation_data_has_pictures_and_ships_them(configure, tmp_path):
    data = write_jsonl(tmp_path / "test.jsonl", [FORMATS["llava"]])
    keys = {"recipes.evaluation.data": str(data), "recipes.evaluation.metrics": ["exact_match", "perplexity"]}
    config = configure(chats(2), more=keys)
    loaded = EvaluationData.of(config)
    assert digests(loaded.prompts.examples[0]) == digests(loaded.full_examples.examples[0]) == DIGESTS
    assert Prompt.of(loaded.prompts.examples[0]).ground_truth == "No"
    assert {tmp_path / path for path in PATHS} < {
        path for each in local_inputs(config) for path in each.files().values()
    }


def test_bytes_in_parquet_beside_text_only_rows(configure, tmp_path):
    images = [{"bytes": A, "path": None}, {"bytes": None, "path": PATHS[1]}]
    rows = [{"prompt": TAGGED[:1], "answer": "No", "images": images}]
    rows += [{"prompt": [user("Hi")], "answer": "Ho", "images": empty} for empty in (None, [])]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "data.parquet")
    report = examine(configure(tmp_path / "data.parquet", technique="rlvr"))
    assert list(map(digests, report.train.examples)) == [DIGESTS, [], []]
    for_rewards = Prompt.of(report.train.examples[0]).columns["images"]
    assert (Path(for_rewards[0]).read_bytes(), for_rewards[1]) == (A, PATHS[1])


def test_a_named_column_and_a_named_folder(first, report, refusal, tmp_path):
    (table := tmp_path / "data.csv").write_text("Ask,Reply,Photo\nWhat?,A shape,b.png\n")
    columns = {"prompt": "Ask", "completion": "Reply", "images": "Photo"}
    assert digests(first(table, columns=columns, image_folder=str(tmp_path / "more"))) == DIGESTS[1:]
    assert f"line 2: the picture {tmp_path}/b.png: it does not exist" in refusal(table, columns=columns)
    assert "has no column foto" in report(table, columns=columns | {"images": "Foto"})["said"]


def test_an_accent_in_a_path_may_be_composed_or_not(first, tmp_path):
    (tmp_path / "caf\u00e9.png").write_bytes(A)
    (tmp_path / "the\u0301.png").write_bytes(B)
    assert digests(first([{"messages": TAGGED, "images": ["cafe\u0301.png", "th\u00e9.png"]}])) == DIGESTS


def png_of(width, height):
    """A PNG's header and its first bytes of pixels."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(100)))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "it is empty"),
        (b"<html>Not found</html>", "it is in none of PNG, JPEG"),
        (A[:-60], "it is damaged"),
        (encoded(draw(0, (300, 300))[0], "JPEG")[:-500], "it is damaged"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (png_of(8001, 8000), "8,001 x 8,000, over the limit of 64,000,000 pixels"),
        (png_of(100_000, 100_000), "over the limit of 64,000,000 pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_picture_is_refused_with_its_line(refusal, tmp_path, content, expected):
    (tmp_path / "bad.png").write_bytes(content)
    said = refusal([FORMATS["llava"], {"question": "Q", "answer": "A", "image": "bad.png"}])
    assert f"line 2: the picture {tmp_path}/bad.png: " in said
    assert expected in said


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": TAGGED, "images": PATHS[:1]}, "field images: 1 picture(s) for 2 <image> placeholder(s)"),
        ({"messages": TAGGED, "images": PATHS * 2}, "field images: 4 picture(s) for 2 <image> placeholder(s)"),
        (with_parts({"type": "image"}, images=PATHS), "field images: 2 picture(s) for 1 image part(s)"),
        (with_parts({"type": "image"}), "1 image part(s) name no picture"),
        ({"messages": TAGGED, "images": ["a.png", None]}, "field images[1]: should be a picture's path"),
        ({"messages": TAGGED, "images": ["a.png", "more"]}, "it is not a file"),
        ({"messages": TAGGED, "images": ["a.png", "gs://bucket/b.png"]}, "cannot be read from gs://"),
        ({"messages": TAGGED, "images": PATHS, "image": "a.png"}, "recipes.data.columns.images"),
        (with_parts({"type": "image", "base64": "%%%"}), "not valid base64"),
        (with_parts({"type": "image", "base64": A64[:100]}), "a picture in the record: it is damaged"),
        ({"messages": [user("Draw"), assistant([{"type": "image", "path": "a.png"}])]}, "an assistant turn holds"),
    ],
)
def test_a_bad_record_is_refused_with_its_line(refusal, record, expected):
    said = refusal([FORMATS["llama_factory"], record])
    assert ", line 2: " in said
    assert expected in said


def test_a_tag_with_no_picture_is_refused_only_beside_an_empty_list(configure, report):
    with pytest.raises(Refusal, match="its column images is empty"):
        check_before_launch(configure([{"messages": TAGGED, "images": []}]), is_new_run=True)
    mixed = report([FORMATS["llama_factory"], {"messages": TAGGED}])
    assert "<image><image>Same?" in mixed["texts"][1]
    assert "so it stays text" in mixed["said"]


def test_a_limit_on_image_tokens_is_reported_if_there_are_no_pictures(report):
    assert "has no pictures" in report(chats(2), image_max_tokens=8)["said"]
    assert "has no pictures" not in report([FORMATS["llava"]], image_max_tokens=8)["said"]


def test_raw_text_cannot_have_pictures(refusal):
    assert "raw text cannot have pictures" in refusal([{"text": "A shape", "image": "a.png"}])


def test_a_launch_finds_a_bad_picture_past_its_sample(configure, monkeypatch):
    monkeypatch.setattr(checking, "MAX_BYTES_CHECKED_IN_FULL", 1000)
    monkeypatch.setattr(checking, "SAMPLE_BYTES", 1000)
    records = [*chats(500), {"messages": TAGGED, "images": ["a.png", "gone.png"]}]
    with pytest.raises(Refusal, match=r"line 501: the picture .*gone.png: it does not exist"):
        check_before_launch(configure(records))
    assert check_before_launch(configure(records, limit=10)).images is None


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(("orientation", "undo"), [(3, 180), (6, 90), (8, 270)])
def test_exif_rotation_is_honoured(image_format, orientation, undo):
    upright = draw(3, (64, 32))[0]
    exif = Image.Exif()
    exif[0x0112] = orientation
    digest = add_image(encoded(upright.rotate(undo, expand=True), image_format, exif=exif))
    assert image_size(digest) == load_image(digest).size == (64, 32)
    assert np.abs(np.asarray(load_image(digest), int) - upright).mean() < 8


def palette_image():
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, 200, 100, 0])
    return image


@pytest.mark.parametrize(
    ("image", "image_format", "options", "expected"),
    [
        (Image.new("L", (8, 8), 90), "PNG", {}, (90, 90, 90)),
        (Image.new("1", (8, 8), 1), "BMP", {}, (255, 255, 255)),
        (Image.new("I;16", (8, 8), 90 * 257), "PNG", {}, (90, 90, 90)),
        (Image.new("I;16B", (8, 8), 90 * 257), "TIFF", {}, (90, 90, 90)),
        (Image.new("F", (8, 8), 0.2), "TIFF", {}, (51, 51, 51)),
        (palette_image(), "GIF", {}, (200, 100, 0)),
        (palette_image(), "PNG", {"transparency": 1}, (255, 255, 255)),
        (Image.new("RGBA", (8, 8), (255, 0, 0, 128)), "PNG", {}, (255, 127, 127)),
        (Image.new("LA", (8, 8), (0, 0)), "PNG", {}, (255, 255, 255)),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", {}, (255, 0, 0)),
    ],
    ids=lambda value: getattr(value, "mode", ""),
)
def test_every_mode_becomes_rgb(image, image_format, options, expected):
    assert load_image(add_image(encoded(image, image_format, **options))).getpixel((4, 4)) == expected


def test_urls_are_fetched_only_when_allowed_and_only_once(configure, first, refusal, monkeypatch):
    monkeypatch.setattr(urls, "_RETRY_WAITS_SECONDS", (0,))
    requests = []

    class Pictures(HubHandler):
        def do_GET(self):
            requests.append(self.path)
            is_busy = len(requests) == 1
            self.send_response(503 if is_busy else 200 if self.path.startswith("/a%20b.png") else 404)
            self.finish_response(A)

    with serving(Pictures) as server:
        found, gone = (
            [with_parts({"type": "image", "url": f"{server}/{name}?key=secret"})] for name in ("a b.png", "c")
        )
        assert f"line 1: the picture {server}/a b.png is a URL" in refusal(found)
        assert check_before_launch(configure(found, allow_image_urls=True).model_copy(update={"dry_run": True})) is None
        assert not requests
        for max_length in (100, 200):
            assert digests(first(found, allow_image_urls=True, max_length=max_length)) == DIGESTS[:1]
        assert len(requests) == 2
        assert "recipes.data.allow_image_urls=true" in refusal(found)
        said = refusal(gone, allow_image_urls=True)
    assert f"{server}/c: it cannot be downloaded: HTTP Error 404" in said
    assert "secret" not in said


@pytest.mark.slow
@pytest.mark.integration
def test_pictures_on_s3(configure, first, refusal, bucket, monkeypatch):
    def put(key, content):
        aws_client("s3").put_object(Bucket=split_uri(bucket)[0], Key=split_uri(f"{bucket}/{key}")[1], Body=content)

    put("pictures/a.png", A)
    put("pictures/b.png", B)
    sources = ["../pictures/a.png", f"{bucket}/pictures/b.png"]
    put("data/train.jsonl", json.dumps({"messages": TAGGED, "images": sources}).encode())
    config = configure(f"{bucket}/data/")
    assert digests(first(f"{bucket}/data/")) == DIGESTS
    before = data_fingerprint(config)
    put("pictures/a.png", B)
    assert digests(first(f"{bucket}/data/")) == DIGESTS[1:] * 2
    assert data_fingerprint(config) != before

    monkeypatch.setattr(image_inputs, "MAX_DOWNLOAD_BYTES", 10)
    assert data_fingerprint(on_cluster(config)) == data_fingerprint(config)
    assert check_before_launch(on_cluster(config)) is None
    missing = [with_parts(bedrock_image({"s3Location": {"uri": f"{bucket}/c.png"}}))]
    assert f"line 1: the picture {bucket}/c.png: it does not exist" in refusal(missing)
    with pytest.raises(Refusal, match="it does not exist"):
        check_before_launch(on_cluster(configure(missing)))


def test_a_changed_picture_changes_the_fingerprint_and_the_examples(configure, first, tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", [FORMATS["axolotl"]])
    before = data_fingerprint(configure(data))
    assert digests(first(data)) == DIGESTS
    copy = shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-copy"))
    (tmp_path / "a.png").write_bytes(B)
    assert data_fingerprint(configure(copy / "data.jsonl")) == before != data_fingerprint(configure(data))
    assert digests(first(data)) == DIGESTS[1:] * 2


def test_data_that_only_talks_of_images_has_the_fingerprint_of_its_file(configure, tmp_path):
    records = [{"prompt": "An <image> tag?", "completion": '{"type": "image", "url": "a.png"}', "images": None}]
    data = write_jsonl(tmp_path / "data.jsonl", records)
    assert data_fingerprint(configure(data)) == stable_hash([[content_hash(data)], []])


@pytest.mark.parametrize("has_images", [True, False])
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "utf16.json", "a.csv", "a.parquet"])
def test_the_quick_search_finds_pictures_after_text_only_records(tmp_path, name, has_images):
    turns = [[user('An "old" image'), assistant("An image")]] * 300 + [FORMATS["axolotl"]["messages"]] * has_images
    rows = [{"messages": json.dumps(each)} for each in turns]
    text = "".join(json.dumps(row) + "\n" for row in rows)
    if name == "a.csv":
        text = "messages\n" + "".join('"' + row["messages"].replace('"', '""') + '"\n' for row in rows)
    content = text.encode("utf-16" if "16" in name else "utf-8")
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    if name == "a.parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / name)
    assert may_have_images(DataFile.local(tmp_path / name), None) == has_images


def test_a_picture_that_is_lost_or_damaged_in_the_cache_is_read_again(first):
    records = [FORMATS["axolotl"]]
    first(records)
    image_path(DIGESTS[1]).unlink()
    image_path(DIGESTS[0]).write_bytes(A[::-1])
    with pytest.raises(Refusal, match="was damaged"):
        load_image(DIGESTS[0])
    assert [load_image(each).tobytes() for each in digests(first(records))] == [draw(n)[0].tobytes() for n in (0, 1)]


@pytest.mark.parametrize("source", ["data/train.jsonl", "data", "data/*.jsonl"])
def test_shipped_data_finds_its_pictures_wherever_they_were(configure, first, tmp_path, source):
    (tmp_path / "data").mkdir()
    write_jsonl(tmp_path / "data/train.jsonl", [{"messages": TAGGED, "images": ["../a.png", f"{tmp_path}/more/b.png"]}])
    config = configure(tmp_path / source)
    before = data_fingerprint(config)
    assert image_folders(config) == [str(tmp_path), str(tmp_path / "more")]
    data = next(each for each in local_inputs(config) if each.is_data)
    shipped = data.value_in(str(tmp_path / "job"))
    for name, path in data.files().items():
        (tmp_path / "job" / name).parent.mkdir(parents=True, exist_ok=True)
        path.rename(tmp_path / "job" / name)
    assert digests(first(shipped)) == DIGESTS
    assert data_fingerprint(on_cluster(configure(shipped), "sm_jobs")) == before


def test_pictures_on_a_file_system_of_the_cluster_are_left_to_the_job(configure):
    elsewhere = configure([{"question": "Q", "answer": "A", "image": "/no-such-mount/pictures/a.png"}])
    assert check_before_launch(on_cluster(elsewhere)) is None
    for config in (elsewhere, on_cluster(configure([{"question": "Q", "answer": "A", "image": "gone/a.png"}]))):
        with pytest.raises(Refusal, match="it does not exist"):
            check_before_launch(config)


def test_the_serverless_service_is_sent_no_pictures(configure):
    with pytest.raises(Refusal, match="line 1: pictures are not supported with cluster=serverless"):
        convert_split(configure([FORMATS["llava"]]), "train", preset_reward=None)


def test_the_report_has_counts_and_thumbnails(report, tmp_path):
    folder = tmp_path / "data"
    write_jsonl(folder / "data.jsonl", chats(4) + image_chats(folder, 2, sizes=[(48, 32)]))
    found = report(folder)
    assert found["images"] == {
        **{"count": 4, "distinct": 2, "examples": 4},
        **{"tokens": 4 * 24, "max_tokens": 24, "max_per_example": 1},
    }
    sample = found["samples"][0]
    assert "<|vision_start|>[picture: 24 tokens]<|vision_end|>Which color?" in sample["text"]
    assert sample["trained_text"].startswith(draw(0)[1])
    assert np.abs(np.asarray(open_thumbnail(sample["images"][0]["thumbnail"]), int) - draw(0)[0]).mean() < 10
    assert "skipped" not in found["said"]
