"""S3 against moto, and the hub against a stand-in on loopback."""

import hashlib
import json
import re

import pytest

from launcher.data import fingerprints
from launcher.data.files import sources
from launcher.data.fingerprints import data_fingerprint
from launcher.data.preflight import check_before_launch
from launcher.support.aws import aws_client
from launcher.support.store import split_uri
from tests.support.hub import HubHandler, serving

pytestmark = pytest.mark.slow
COMMIT = "a" * 40


def line(answer):
    return json.dumps({"prompt": "Q", "completion": answer}).encode() + b"\n"


def answers(found):
    return [text.removesuffix("<|im_end|>") for text in found["trained"]]


def put(uri, content):
    bucket, key = split_uri(uri)
    aws_client("s3").put_object(Bucket=bucket, Key=key, Body=content)


@pytest.mark.integration
def test_an_object_a_prefix_and_a_glob_in_s3(report, refusal, bucket):
    for key in ("data/a.jsonl", "data/b é.jsonl", "data/deep/c.jsonl", "data-old/d.jsonl", "data/_SUCCESS"):
        put(f"{bucket}/{key}", line(key.rpartition("/")[2][0]))
    assert answers(report(f"{bucket}/data/a.jsonl")) == ["a"]
    assert answers(report(f"{bucket}/data")) == answers(report(f"{bucket}/data/**/*.jsonl")) == ["a", "b", "c"]
    assert answers(report(f"{bucket}/data/*.jsonl")) == ["a", "b"]
    put(f"{bucket}/data/a.jsonl", line("changed") + b"{broken")
    assert f"{bucket}/data/a.jsonl, line 2: not valid JSON" in refusal(f"{bucket}/data")
    assert "Nothing is at" in refusal(f"{bucket}/dat")
    assert "does not exist" in refusal("s3://no-such-bucket/a.jsonl")


@pytest.mark.integration
def test_a_saved_dataset_dict_in_s3_gives_one_split(report, bucket, tmp_path):
    import datasets

    splits = {name: datasets.Dataset.from_list([json.loads(line(name))]) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    for path in tmp_path.glob("saved/**/*.*"):
        put(f"{bucket}/{path.relative_to(tmp_path)}", path.read_bytes())
    assert answers(report(f"{bucket}/saved")) == ["train"]


@pytest.mark.integration
def test_a_copy_in_s3_has_the_same_fingerprint(configure, bucket, chats_file, monkeypatch):
    put(f"{bucket}/staged/0.jsonl", chats_file.read_bytes())
    config = configure(f"{bucket}/staged/")
    assert data_fingerprint(config) == data_fingerprint(configure(chats_file))
    assert check_before_launch(config).examples == 28
    assert data_fingerprint(config.model_copy(update={"dry_run": True})) is None
    monkeypatch.setattr(sources, "MAX_DOWNLOAD_BYTES", 100)
    elsewhere = config.model_copy(update={"cluster": config.cluster.model_copy(update={"type": "slurm"})})
    assert data_fingerprint(config) and data_fingerprint(elsewhere) is None and check_before_launch(elsewhere) is None


def test_s3_that_does_not_answer_is_not_accessible(configure, refusal):
    assert check_before_launch(configure("s3://bucket/a.jsonl")) is None
    assert "Cannot read s3://bucket/a.jsonl" in refusal("s3://bucket/a.jsonl")


REPOSITORIES = {
    "owner/plain": [
        "README.md",
        "data/train-00000-of-00002.jsonl",
        "data/train-00001-of-00002.jsonl",
        "data/test.jsonl",
    ],
    "owner/subsets": ["main/train.jsonl", "other/train.jsonl"],
    "owner/plain@refs%2Fconvert%2Fparquet": ["default/train/0000.jsonl", "default/test/0000.jsonl"],
    "owner/plain@refs%2Fpr%2F12": ["proposed.jsonl"],
}


class Hub(HubHandler):
    blob_id = "1" * 40

    def do_GET(self):
        path = self.path.partition("?")[0].removeprefix("/api").removeprefix("/datasets/")
        repository, is_file, name = re.sub(r"/(revision|resolve)/(refs[^/]+)", r"@\2/\1/main", path).partition(
            "/resolve/main/"
        )
        repository = repository.removesuffix("/revision/main")
        if repository not in REPOSITORIES:
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            body = b""
        else:
            siblings = [
                {"rfilename": name, "size": len(line(name)), "blobId": self.blob_id}
                for name in REPOSITORIES[repository]
            ]
            body = (
                line(name) if is_file else json.dumps({"id": repository, "sha": COMMIT, "siblings": siblings}).encode()
            )
            self.send_response(200)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.finish_response(body)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    from huggingface_hub import constants

    with serving(Hub) as endpoint:
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield constants


def test_a_hub_data_set_gives_its_split_and_serves_offline_afterwards(report, refusal, hub, monkeypatch):
    found = report("owner/plain", "hf://datasets/owner/plain")
    assert answers(found) == REPOSITORIES["owner/plain"][1:3] and found["validation"]["examples"] == 1
    assert answers(report("hf://datasets/owner/plain/data/test.jsonl")) == ["data/test.jsonl"]
    assert "one of: hf://datasets/owner/subsets/main/train.jsonl, " in refusal("owner/subsets")
    assert answers(report("hf://datasets/owner/subsets/other")) == ["other/train.jsonl"]
    assert "has no val split" in refusal("owner/plain", "owner/subsets")
    assert "the hub has none of that name" in refusal("owner/missing")
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)
    assert answers(report("owner/plain")) == answers(found)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("hf://datasets/owner/plain@refs/convert/parquet", "default/train/0000.jsonl"),
        ("hf://datasets/owner/plain@refs%2Fconvert%2Fparquet/default/test", "default/test/0000.jsonl"),
        ("owner/plain@refs/convert/parquet/default/test/0000.jsonl", "default/test/0000.jsonl"),
        ("hf://datasets/owner/plain@refs/pr/12", "proposed.jsonl"),
    ],
)
def test_the_hubs_own_branches_are_revisions(report, hub, source, expected):
    assert answers(report(source)) == [expected]


def test_offline_what_another_program_put_in_the_hubs_cache_is_used(
    report, refusal, hub, monkeypatch, tmp_path, caplog
):
    from huggingface_hub import hf_hub_download

    def download(name, revision=None):
        with monkeypatch.context() as online:
            online.setattr(hub, "HF_HUB_OFFLINE", False)
            hf_hub_download("owner/plain", name, repo_type="dataset", revision=revision)

    monkeypatch.setenv("HYPERLAUNCH_CACHE_DIR", str(tmp_path / "ours"))
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)
    assert "not a local path or in the hub's cache" in refusal("owner/plain")
    shards = REPOSITORIES["owner/plain"][1:3]
    download(shards[0])
    assert "Only 1 of the 2 files" in refusal("owner/plain")
    assert "Only 1 of the 2 files" in refusal("hf://datasets/owner/plain/data/train-*")
    download(shards[1])
    assert answers(report("owner/plain")) == shards and "the 2 file(s) of it in the hub's cache" in caplog.text
    assert "hf download owner/plain" in refusal("owner/plain", "owner/plain")
    download("default/train/0000.jsonl", "refs/convert/parquet")
    assert answers(report("owner/plain@refs/convert/parquet/default")) == ["default/train/0000.jsonl"]


def test_a_changed_file_on_the_hub_is_noticed_without_a_download(configure, hub, monkeypatch, tmp_path):
    config = configure("owner/plain")
    first = fingerprints.etags_fingerprint(config)
    assert first and fingerprints.etags_fingerprint(config) == first
    monkeypatch.setattr(Hub, "blob_id", "2" * 40)
    assert fingerprints.etags_fingerprint(config) not in (first, None) and not (tmp_path / "hub").exists()
