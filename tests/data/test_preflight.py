"""The `data` command, the check before launch, and the fingerprint."""

import shutil
import subprocess
import sys
from collections import Counter

import pytest

from launcher.data import cache, checking
from launcher.data import prepare as prepare_module
from launcher.data.examples import DataProfile
from launcher.data.fingerprints import data_fingerprint
from launcher.data.preflight import check_before_launch
from launcher.data.prepare import prepare
from launcher.support.errors import Refusal
from tests.support import tiny
from tests.support.helpers import write_jsonl

PAIR = {"prompt": "Q", "completion": "A"}


def modules_after(code, *arguments):
    program = f"import sys\n{code}\nprint(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", program, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.split())


def test_the_command_prints_counts_and_the_first_three_examples(cli, byte_model, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Q", "completion": f"[b]\x1b{n}"} for n in range(5)])
    overrides = [f"recipes.model.name_or_path={byte_model}", f"recipes.data.train={path}"]
    found = cli("data", *overrides, "--json").json()
    names = ("format", "records", "examples", "dropped", "truncated", "tokens", "trained_tokens")
    assert [found[name] for name in names] == ["prompt_completion", 5, 5, 0, 0, 5 * 26, 5 * 6]
    assert [sample["trained_text"] for sample in found["samples"]] == [f"[b]\x1b{n}<|im_end|>" for n in range(3)]
    assert found["samples"][0]["text"] == "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n[b]\x1b0<|im_end|>"
    shown = cli("data", *overrides).out
    assert "assistant\n[[[b]\\x1b0<|im_end|>]]" in shown and "#" * 40 + " 5" in shown


def test_the_command_takes_a_file_without_a_key(cli, byte_model, tmp_path):
    (tmp_path / "year=2025").mkdir()
    path = write_jsonl(tmp_path / "year=2025" / "a, b.jsonl", [PAIR])
    model = f"recipes.model.name_or_path={byte_model}"
    assert cli("data", str(path), "--json", model).json()["files"] == [str(path)]
    assert "absent.csv does not exist" in cli("data", "absent.csv", model).err
    assert "given twice" in cli("data", str(path), f"recipes.data.train={path}").err
    assert "recipes=mine.yaml" in cli("data", "mine.yaml").err


def test_the_command_shows_the_commonest_labels_and_the_rarest(cli, byte_model, tmp_path, monkeypatch):
    counts = {f"class {number}": 30 - number for number in range(30)}
    examine = prepare_module.examine

    def with_labels(config):
        report = examine(config)
        report.train.stats.labels = Counter(dict(reversed(counts.items())))
        return report

    monkeypatch.setattr(prepare_module, "examine", with_labels)
    arguments = ["data", str(write_jsonl(tmp_path / "a.jsonl", [PAIR])), f"recipes.model.name_or_path={byte_model}"]
    assert list(cli(*arguments, "--json").json()["labels"].items()) == list(counts.items())
    shown = cli(*arguments).out
    assert "Labels (30)\n      30   6.5%  class 0\n" in shown
    assert "class 18\n     ... 10 more; --json lists all\n       1   0.2%  class 29\n" in shown


def test_on_a_terminal_trained_tokens_are_green(cli, byte_model, tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    path = write_jsonl(tmp_path / "a.jsonl", [PAIR])
    shown = cli("data", f"recipes.model.name_or_path={byte_model}", f"recipes.data.train={path}").out
    assert "\x1b[32mA<|im_end|>\x1b[0m" in shown


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("null", "recipes.data.train: required"),
        ("builtin:demi", "Did you mean builtin:demo?"),
        ("*.csv", "recipes.data.train: no file matches *.csv"),
        ("data/train.jsonl", "does not exist"),
        ("gs://bucket/a.jsonl", "gs:// cannot be read"),
        (".", "holds no data file"),
    ],
)
def test_a_source_that_cannot_be_read_is_refused(cli, source, expected):
    result = cli("data", f"recipes.data.train={source}")
    assert result.status == 2 and expected in result.err


def test_bad_data_stops_a_launch_before_anything_is_written(cli, byte_model, tmp_path):
    path = write_jsonl(tmp_path / "bad.jsonl", [PAIR, {"prompt": "Q"}])
    result = cli(f"recipes.model.name_or_path={byte_model}", f"recipes.data.train={path}")
    assert result.status == 2 and "bad.jsonl, line 2: field completion" in result.err
    assert not (tmp_path / "results").exists()


def test_the_fingerprint_follows_content_not_names(configure, chats_file, tmp_path):
    copy = shutil.copy(chats_file, tmp_path / "staged.jsonl")
    original = data_fingerprint(configure(chats_file))
    assert data_fingerprint(configure(copy)) == data_fingerprint(configure(tmp_path)) == original
    assert data_fingerprint(configure(copy, copy)) not in (original, data_fingerprint(configure([copy, copy])))
    copy.write_text(copy.read_text().replace("It is", "It IS"))
    assert data_fingerprint(configure(copy)) != original


def test_a_large_file_is_hashed_once_until_it_changes(configure, tmp_path, monkeypatch):
    hash_file, hashed = cache._hash_file, []
    monkeypatch.setattr(cache, "_hash_file", lambda path: hashed.append(path) or hash_file(path))
    path = tmp_path / "big.txt"
    path.write_text("x" * 5 * 2**20)
    first = data_fingerprint(configure(path))
    assert data_fingerprint(configure(path)) == first and len(hashed) == 1
    path.write_text("y" * 5 * 2**20 + "y")
    assert data_fingerprint(configure(path)) != first


def test_a_small_set_is_checked_whole_and_a_large_one_by_sample(configure, tmp_path, monkeypatch):
    records = tiny.chats(1500)
    for part in range(2):
        write_jsonl(tmp_path / f"{part}.jsonl", records[part::2])
    monkeypatch.setattr(checking, "SAMPLE_BYTES", 2**16)
    monkeypatch.setattr(checking, "MAX_BYTES_CHECKED_IN_FULL", 2**16)
    config = configure(tmp_path)
    sampled = check_before_launch(config)
    exact = DataProfile.of(prepare(config).train)
    assert sampled.longest == 2048 > exact.longest
    assert (sampled.examples, sampled.tokens) == pytest.approx((exact.examples, exact.tokens), rel=0.1)
    assert check_before_launch(config) == exact  # The cache has it all now.
    assert check_before_launch(configure(tmp_path, limit=10)).examples == 10
    assert check_before_launch(configure(tmp_path, limit=1000)).examples == 1000


@pytest.mark.parametrize(("overlong", "data"), [(3, {}), (1, {"val_fraction": 0.1}), (30, {})])
def test_a_sample_of_a_few_long_records_does_not_speak_for_the_rest(configure, monkeypatch, overlong, data):
    lengths = [20_000] * overlong + [10_000] * (40 - overlong)
    records = [{"input_ids": [100 + number] * length} for number, length in enumerate(lengths)]
    monkeypatch.setattr(checking, "SAMPLE_BYTES", 2**16)
    monkeypatch.setattr(checking, "MAX_BYTES_CHECKED_IN_FULL", 2**16)
    config = configure(records, max_length=15_000, overlong="drop", **data)
    if overlong == 30:
        with pytest.raises(Refusal, match="would be lost"):
            check_before_launch(config)
    else:
        assert check_before_launch(config).examples > 1


@pytest.mark.parametrize("model", ["/fsx/models/llama", "some-owner/not-cached"])
def test_without_the_tokenizer_records_are_still_checked(configure, caplog, model):
    config = configure([PAIR], model=model)
    assert check_before_launch(config) is None and "not their lengths or masks" in caplog.text
    with pytest.raises(Refusal, match="line 2: field completion"):
        check_before_launch(configure([PAIR, {"prompt": "Q"}], model=model))
    with pytest.raises(Refusal, match=r"recipes\.model\.name_or_path"):
        check_before_launch(config, launching=True)


def test_only_a_dry_run_goes_on_with_no_data(configure):
    dry = configure(None, more={"dry_run": True})
    assert data_fingerprint(dry) is None and check_before_launch(dry) is None
    for ask in (data_fingerprint, check_before_launch):
        with pytest.raises(Refusal, match=r"recipes\.data\.train: required"):
            ask(configure(None))


def test_a_script_has_no_data(configure):
    config = configure(None, technique="script")
    assert data_fingerprint(config) is None and check_before_launch(config) is None


@pytest.mark.slow
def test_data_not_accessible_costs_no_heavy_import():
    code = """
from launcher.data.preflight import check_before_launch
from launcher.data.fingerprints import data_fingerprint
from launcher.recipe.compose import load
for source in sys.argv[1:]:
    config = load([f"recipes.data.train={source}", "dry_run=true"], check_files=False)
    assert data_fingerprint(config) is None and check_before_launch(config) is None
"""
    modules = modules_after(code, "/fsx/data/*.jsonl", "s3://bucket/a.jsonl", "owner/name")
    assert not modules & {"numpy", "pyarrow", "transformers", "boto3", "huggingface_hub"}


@pytest.mark.slow
def test_tokenizing_needs_no_torch_and_a_second_start_no_transformers(byte_model, chats_file, tmp_path, monkeypatch):
    monkeypatch.setenv("HYPERLAUNCH_CACHE_DIR", str(tmp_path))
    code = """
from launcher.data.prepare import prepare
from launcher.recipe.compose import load
assert len(prepare(load(sys.argv[1:])).train) == 28
"""
    overrides = [f"recipes.model.name_or_path={byte_model}", f"recipes.data.train={chats_file}"]
    first, second = modules_after(code, *overrides), modules_after(code, *overrides)
    assert "transformers" in first and "torch" not in first
    assert "transformers" not in second
