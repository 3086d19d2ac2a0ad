"""Length policy, raw text, validation data and the cache."""

import logging
import shutil
import threading
from pathlib import Path
from typing import Literal

import numpy as np
import pytest

from launcher.data import cache
from launcher.data.dataset import building, splits
from launcher.data.evaluation import evaluation_warnings
from launcher.data.prepare import examine, prepare
from launcher.recipe.schema.techniques.base import ComputeProfile, TechniqueConfig
from launcher.support.errors import Refusal
from tests.data.support import assistant, user
from tests.support import tiny
from tests.support.helpers import write_jsonl

FRAME_TOKENS = 19  # Of the template, before the answer.


def pair(prompt_length, answer_length):
    return {"prompt": "q" * prompt_length, "completion": "a" * answer_length}


def origins(examples):
    return [int(example.origin.rpartition(" ")[2]) for example in examples]


def test_long_examples_are_cut_or_dropped_and_counted(report):
    data = [pair(1, 9), pair(1, 2), pair(1, 3), pair(1, 14), pair(50, 4), pair(1, 0), pair(1, 4), pair(1, 5)]
    found = report(data, max_length=FRAME_TOKENS + 11)
    assert found["trained"][0] == "a" * 9 + "<|im_end|>" and found["trained"][3] == "a" * 10
    counts = [found[name] for name in ("records", "examples", "truncated", "dropped", "lost_trained_tokens")]
    assert counts == [8, 6, 1, 2, 5 + 5]
    assert "the prompt fills max_length=30" in found["said"] and "no assistant turn to train" in found["said"]
    found = report(data, max_length=FRAME_TOKENS + 11, overlong="drop")
    assert [found[name] for name in ("examples", "truncated", "dropped")] == [5, 0, 3]


def test_a_cut_in_a_later_prompt_ends_the_example_at_the_answer_before(report):
    found = report([{"messages": [user("Q"), assistant("Long answer"), user("q" * 99), assistant("B")]}], max_length=60)
    assert found["texts"][0].endswith("Long answer<|im_end|>") and found["truncated"] == 1


def test_a_record_of_megabytes_is_truncated(report):
    found = report([pair(1, 3_000_000), pair(1, 1), pair(1, 2)], max_length=100)
    assert found["truncated"] == 1 and found["trained"][0] == "a" * (99 - FRAME_TOKENS)


@pytest.mark.parametrize("long", [pair(99, 1), pair(1, 500)])
def test_losing_most_of_the_data_is_refused(report, refusal, long):
    data = [pair(1, 1), long, long]
    message = refusal(data, max_length=40)
    assert "of the data would be lost" in message and "Raise recipes.data.max_length (the longest example" in message
    assert report(data, max_length=40, max_lost=1)["examples"] >= 1


def test_data_with_no_label_is_refused_whatever_the_setting(refusal):
    assert "100% of the data would be lost" in refusal([{"messages": [user("Q")]}], max_lost=1)


def test_pretraining_packs_every_token_with_eos_between_documents(report, tmp_path):
    documents = ["x" * 25, "short", "ends already<|im_end|>", "y" * 12]
    book = tmp_path / "book.txt"
    book.write_text("One\n\n\nTwo\n")
    records = write_jsonl(tmp_path / "a.jsonl", [{"text": text, "label": 1} for text in [*documents, " "]])
    found = report([records, book], technique="pretrain", max_length=10)
    whole = [text.removesuffix("<|im_end|>") for text in documents] + ["One\n\n\nTwo\n"]
    assert "".join(found["texts"]) == "".join(f"{text}<|im_end|>" for text in whole)
    assert [bar["to"] for bar in found["histogram"]][-1] == 10
    assert [found[name] for name in ("tokens", "examples", "trained_tokens", "dropped")] == [69, 7, 62, 1]


def test_a_last_lone_token_is_still_trained(report):
    found = report([{"text": "abcd"}], technique="pretrain", max_length=4)
    assert found["trained"] == ["bcd", "<|im_end|>"]


def test_under_sft_each_raw_text_is_its_own_example_with_one_bos(report, family_model):
    found = report([{"text": "one"}, {"text": "<bos>two", "id": 2}], model=family_model("gemma"))
    assert found["texts"] == ["<bos>one<eos>", "<bos>two<eos>"] and "Raw text" in found["said"]


def test_val_fraction_follows_the_seed_and_keeps_file_order(configure, chats_file):
    def split(seed):
        data = prepare(configure(chats_file, val_fraction=0.25, more={"recipes.run.seed": seed}))
        assert data.val.lengths.tolist() == [len(example.sequences[0].ids) for example in data.val]
        return origins(data.train), origins(data.val)

    train, val = split(0)
    assert len(val) == 7 and sorted(train + val) == list(range(1, 29)) and train == sorted(train)
    assert split(0) == (train, val) != split(1)


def test_a_conversation_stays_on_one_side_of_the_split(configure, family_model, chats_file):
    data = prepare(configure(chats_file, val_fraction=0.5, model=family_model("gptoss")))
    assert len(data.train) + len(data.val) == 38 and set(origins(data.train)).isdisjoint(origins(data.val))


def test_duplicates_and_overlap_are_counted_and_limit_spares_validation(report):
    found = report(
        [pair(1, 1), pair(2, 1), pair(1, 1), pair(5, 1)], [pair(1, 1), pair(2, 2), pair(5, 1), pair(6, 1)], limit=3
    )
    assert found["duplicates"] == 1
    assert [found["validation"][name] for name in ("examples", "overlap", "prompt_overlap")] == [4, 1, 2]
    packed = report([{"text": "abc"}, {"text": "de"}, {"text": "abc"}], [{"text": "de"}], technique="pretrain")
    assert (packed["duplicates"], packed["validation"]["overlap"]) == (1, 1)


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """Grows by one for each tokenizing, in a cache of this test's own."""
    monkeypatch.setenv("HYPERLAUNCH_CACHE_DIR", str(tmp_path / "cache"))
    build, folders = splits.build_dataset, []
    monkeypatch.setattr(splits, "build_dataset", lambda folder, *rest: folders.append(folder) or build(folder, *rest))
    return folders


def test_the_cache_goes_by_content_tokenizer_and_settings(configure, family_model, chats_file, tmp_path, builds):
    prepare(configure(chats_file))
    copy = shutil.copy(chats_file, tmp_path / "copy.jsonl")
    assert prepare(configure(copy, val_fraction=0.1)).train[0].origin.startswith(str(copy))
    assert len(builds) == 1
    changes = [{"max_length": 999}, {"limit": 3}, {"system_prompt": "S"}, {"overlong": "drop"}]
    changes += [{"model": family_model("gemma")}, {"template": " " + tiny.CHAT_TEMPLATE}]
    for change in changes:
        prepare(configure(copy, **change))
    copy.write_text(copy.read_text().replace("It is", "It IS"))
    prepare(configure(copy))
    assert len(builds) == 2 + len(changes)


@pytest.mark.parametrize("name", ["prepare.py", "formats/reader.py", "tokenization/jinja/plain_chat.jinja"])
def test_the_cache_key_covers_every_file_of_the_package(tmp_path, name):
    same, edited = (shutil.copytree(Path(cache.__file__).parent, tmp_path / copy) for copy in ("same", "edited"))
    (edited / name).write_text((edited / name).read_text() + " ")
    assert cache.code_version() == cache.code_version(same) != cache.code_version(edited)


def test_a_new_technique_is_read_by_its_data_kind(configure, builds):
    class Toy(TechniqueConfig):
        job_kind = "train"
        data_kind = "pairs"
        name: Literal["toy"] = "toy"

        def compute_profile(self):
            return ComputeProfile(sequences_per_example=2)

    def with_toy(config):
        return config.model_copy(update={"recipes": config.recipes.model_copy(update={"technique": Toy()})})

    config = configure([{"prompt": "Q", "chosen": "A", "rejected": "B"}], technique="dpo")
    assert len(prepare(with_toy(config)).train[0].sequences) == len(prepare(config).train[0].sequences) == 2
    assert len(builds) == 1
    with pytest.raises(Refusal, match="technique=toy needs a chosen and a rejected answer"):
        prepare(with_toy(configure([pair(1, 1)])))


def test_notes_are_selected_by_their_kind_and_not_their_words(configure, refusal):
    message = refusal([{"messages": [user("Q")], "max_length": 5}])
    assert "Columns not used: max_length" in message and message.endswith("Fix the records.")
    records = [{"prompt": "Q", "chosen": "A" * 99, "rejected": "B", "score": 1}]
    report = examine(configure(records, max_length=100))
    assert len(report.warnings) == 3
    assert [line.split()[0] for line in evaluation_warnings([report.train])] == ["Truncated"]


def test_those_who_start_together_tokenize_once(configure, chats_file, builds):
    config, lengths = configure(chats_file), []
    threads = [threading.Thread(target=lambda: lengths.append(len(prepare(config).train))) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert lengths == [28] * 4 and len(builds) == 1


def test_without_working_locks_the_first_entry_stands(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError("Function not implemented")

    def overtaken(scratch):
        cache.get_or_build(entry, lambda other: (other / "by").write_text("the quicker"))
        (scratch / "by").write_text("the slower")

    monkeypatch.setattr(cache.fcntl, "flock", no_locks)
    entry = tmp_path / "entry"
    assert (cache.get_or_build(entry, overtaken) / "by").read_text() == "the quicker"
    assert not list(tmp_path.glob(".*.partial"))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_workers_give_the_same_result_as_one_process(configure, monkeypatch, tmp_path):
    config, results = configure([*tiny.chats(60), pair(1, 0), {"messages": [user("Q")]}]), []
    monkeypatch.setattr(building, "_BATCH_CHARACTERS", 600)
    for cores in (1, 2):
        monkeypatch.setenv("HYPERLAUNCH_CACHE_DIR", str(tmp_path / f"cache{cores}"))
        monkeypatch.setattr(building, "_usable_cores", lambda cores=cores: cores)
        assert isinstance(prepare(config).train.ids, np.memmap)
        results.append({path.name: path.read_bytes() for path in (tmp_path / f"cache{cores}").glob("examples/*/*")})
    assert results[0] == results[1] and b"no assistant turn" in results[0]["stats.json"]


def test_the_report_is_logged_only_when_asked_for(configure, chats_file, caplog):
    caplog.set_level(logging.INFO, "launcher")
    prepare(config := configure(chats_file), log_report=True)
    prepare(config)
    assert len(caplog.messages) == 1 and caplog.messages[0].startswith("Data (messages): 28 records, 28 examples")


def test_a_cache_that_cannot_be_written_names_the_variable(refusal, chats_file, monkeypatch):
    monkeypatch.setenv("HYPERLAUNCH_CACHE_DIR", str(chats_file))
    assert "Set HYPERLAUNCH_CACHE_DIR" in refusal(chats_file)
