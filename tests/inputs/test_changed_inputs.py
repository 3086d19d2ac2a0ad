"""An input that changes while the job is queued, or between a stop and a resume."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from launcher.api import load
from launcher.data import fingerprints
from launcher.data.files import sources
from launcher.data.fingerprints import input_fingerprints
from launcher.data.model import weights
from launcher.data.model.weights import weights_fingerprint
from launcher.recipe.input_changes import changed_inputs
from launcher.runs import starts
from launcher.runs.outputs import OutputFolder
from launcher.support.aws import aws_client
from launcher.support.errors import Refusal
from launcher.support.store import split_uri
from launcher.training.diloco.store import claim_store
from launcher.training.outputs.inputs import checked_inputs, require_same_base
from tests.inputs.support import LOCAL, change_weights, edit_json, peft_adapter, refusal_of, stopped_run
from tests.released.commands import JOBS
from tests.released.support import queue, run, run_queued


def append(path, text):
    Path(path).write_text(Path(path).read_text() + text)


CHANGES = {
    "the data": lambda: append("data/chats.jsonl", '{"prompt": "Q", "completion": "A"}\n'),
    "the weights of recipes.model.name_or_path": lambda: change_weights("base/model.safetensors"),
    "the config.json": lambda: edit_json("base/config.json", rms_norm_eps=0.1),
    "the tokenizer or the chat template": lambda: append("base/chat_template.jinja", " "),
    "the weights of recipes.model.adapter": lambda: change_weights("adapter/adapter_model.safetensors"),
    "a chat template, reward": lambda: append("data/template.jinja", " "),
}


@pytest.mark.parametrize("what", CHANGES)
def test_the_job_refuses_an_input_that_changed_in_the_queue(what):
    adapter = peft_adapter("base", "adapter")
    (folder,) = queue([*LOCAL, f"recipes.model.adapter={adapter}", "recipes.model.chat_template=data/template.jinja"])
    config, outputs = folder.config(), folder.outputs()
    assert checked_inputs(config, outputs, str(outputs.checkpoints_dir)) == config.recipes.run.inputs
    CHANGES[what]()
    with pytest.raises(Refusal, match=f"changed since this job was launched:\n  {what}"):
        checked_inputs(config, outputs, str(outputs.checkpoints_dir))


@pytest.mark.slow
def test_a_run_that_has_not_trained_takes_its_fixed_inputs():
    folders = queue(LOCAL)
    change_weights("base/model.safetensors")
    assert "since this job was launched" in refusal_of(run_queued(folders))
    assert run(LOCAL).succeeded().folder == folders[0]


@pytest.mark.slow
def test_a_base_that_changed_after_a_stop_is_refused_until_it_is_put_back(monkeypatch):
    stopped = stopped_run(LOCAL)
    change_weights("base/model.safetensors")
    with pytest.raises(Refusal, match=r"began:\n  the weights of recipes\.model\.name_or_path"):
        queue(LOCAL)
    with pytest.raises(Refusal, match="Put the model that it trained on back"):
        require_same_base(stopped.folder.config(), stopped.outputs, with_tokenizer=False)
    with monkeypatch.context() as blind:  # As a launcher that sees neither the model nor the job's state.
        blind.setattr("launcher.api.launching.local_model_folder", lambda config: None)
        assert "began:\n  the weights of" in refusal_of(run(LOCAL))
    change_weights("base/model.safetensors")
    Path("base/README.md").write_text("Notes are no part of the model.")
    assert "Continuing from the checkpoint of step 2" in run(LOCAL).succeeded().log


@pytest.mark.slow
def test_a_finished_run_whose_metrics_are_elsewhere_notices_a_changed_input():
    run(LOCAL).succeeded().outputs.metrics_file.unlink()
    change_weights("base/model.safetensors")
    with pytest.raises(Refusal, match=r"began:\n  the weights of"):
        queue(LOCAL)


def test_a_replica_with_other_inputs_is_refused(tmp_path):
    store, owner = str(tmp_path / "store"), {"run": "a"}
    for _ in range(2):
        claim_store(store, owner, {"model_weights": "first"})
    with pytest.raises(Refusal, match="since the first replica began:\n  the weights of"):
        claim_store(store, owner, {"model_weights": "second"})


@pytest.mark.slow
def test_checkpoints_that_outlive_their_run_folder_keep_its_inputs():
    command = [*LOCAL, "recipes.exp_manager.checkpoint_dir=kept"]
    shutil.rmtree(stopped_run(command).folder.path)
    change_weights("base/model.safetensors")
    assert "began:\n  the weights of" in refusal_of(run(command))


@pytest.mark.slow
def test_a_damaged_reference_file_is_computed_again():
    command = [*JOBS["dpo"], "recipes.run.name=damaged"]
    stopped_run(command)
    (path,) = Path("shared-checkpoints").glob("run-*/reference/*")
    content = path.read_bytes()
    path.write_bytes(content[8:16] + content[:8] + content[16:])
    assert "are damaged or out of date" in run(command).succeeded().log
    assert path.read_bytes() == content


@pytest.mark.parametrize("hashed_whole", [True, False])
def test_weights_count_by_their_tensors_and_not_by_their_files(monkeypatch, hashed_whole):
    if not hashed_whole:
        monkeypatch.setattr(weights, "_MAX_BYTES_HASHED_IN_FULL", 0)
        monkeypatch.setattr(weights, "_SAMPLED_CHUNKS", 1)
        monkeypatch.setattr(weights, "_CHUNK_BYTES", 16)
    tensors = load_file("base/model.safetensors")
    sharded = Path("sharded")
    sharded.mkdir()
    shard_of = {name: f"{number % 2}.safetensors" for number, name in enumerate(tensors)}
    (sharded / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))

    def saved(tensors):
        for shard in set(shard_of.values()):
            save_file({name: tensors[name] for name in tensors if shard_of[name] == shard}, sharded / shard)
        return weights_fingerprint(sharded)

    assert weights_fingerprint(sharded) is None
    assert saved(tensors) == weights_fingerprint(Path("base"))
    changed = {saved(tensors | {name: tensor + 1}) for name, tensor in tensors.items()}
    assert len(changed | {saved(tensors)}) == len(tensors) + 1


@pytest.mark.slow
@pytest.mark.integration
def test_remote_data_too_large_to_download_counts_by_its_etags(bucket, monkeypatch):
    monkeypatch.setattr(sources, "MAX_DOWNLOAD_BYTES", 10)
    config = load([*LOCAL, "cluster=slurm", f"recipes.data.train=[{bucket}/a.jsonl,data/chats.jsonl]"])

    def inputs_with(answer):
        row = json.dumps({"prompt": "Q", "completion": answer})
        aws_client("s3").put_object(Bucket=split_uri(bucket)[0], Key="a.jsonl", Body=row.encode())
        return input_fingerprints(config, None)

    first = inputs_with("A")
    assert fingerprints.data_fingerprint_in_job(config) is None
    assert changed_inputs(first, inputs_with("A")) == []
    assert changed_inputs(first, inputs_with("B")) == ["data_etags"]
    append("data/chats.jsonl", "\n")
    assert changed_inputs(first, inputs_with("A")) == ["data_etags"]


def test_a_job_that_cannot_read_its_data_fails_and_takes_no_other_identity():
    config = load([*LOCAL, "recipes.data.train=s3://bucket/a.jsonl"])
    assert fingerprints.data_fingerprint(config) is None
    with pytest.raises(Refusal, match="Cannot read s3://bucket"):
        fingerprints.data_fingerprint_in_job(config)


def test_each_start_records_its_libraries_and_warns_of_a_change(tmp_path, monkeypatch, caplog):
    outputs = OutputFolder(tmp_path / "run")
    starts.record_start(outputs, 0.0, from_step=0)
    starts.record_start(outputs, 0.0, from_step=2)
    versions = starts.read_starts(outputs)[0].versions
    assert "library versions" not in caplog.text
    monkeypatch.setattr(starts, "library_versions", lambda: versions | {"transformers": "99"})
    starts.record_start(outputs, 0.0, from_step=4)
    assert f"transformers {versions['transformers']} -> 99." in caplog.text


@pytest.mark.slow
def test_a_job_logs_the_report_on_its_data_once(cli):
    result = cli(*LOCAL)
    assert result.status == 0 and (result.out + result.err).count("Data (messages)") == 1
