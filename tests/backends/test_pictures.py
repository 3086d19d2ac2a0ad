"""Pictures reach a job on each kind of cluster, and the commands show them."""

import base64
import json
import shutil
from pathlib import Path

import pytest

import launcher
from launcher.data.images.store import load_image
from launcher.data.prepare import examine
from tests.reporting.pages import page_at
from tests.support.helpers import write_jsonl
from tests.support.images import draw, encoded, image_chats, save_without_weights

pytestmark = pytest.mark.slow
DRY_RUN = ["recipes.run.name=job", "dry_run=true"]


@pytest.fixture
def data(tmp_path):
    """A data file whose pictures are in another folder."""
    records = [record | {"images": [f"../{record['images'][0]}"]} for record in image_chats(tmp_path, 2)]
    (tmp_path / "text").mkdir()
    return write_jsonl(tmp_path / "text/train.jsonl", records)


@pytest.fixture
def model(tmp_path):
    import torch  # noqa: F401  With torch loaded, a new tokenizer is read in this process, which is quicker.

    return f"recipes.model.name_or_path={save_without_weights(tmp_path / 'model', 'qwen3_5')}"


def dry_run(cli, data, *overrides):
    result = cli("recipes.model.name_or_path=/fsx/model", f"recipes.data.train={data}", *DRY_RUN, *overrides)
    assert result.status == 0, result.err
    return " ".join(result.err.split())


def test_a_sagemaker_job_uploads_the_pictures(cli, data, tmp_path):
    dry_run(cli, data, "cluster=sm_jobs")
    uploads = json.loads((tmp_path / "results/job/launch/uploads.json").read_text())
    assert sorted(Path(path).name for uri, path in uploads.items() if "/local/train/" in uri) == [
        *("0.png", "1.png", "train.jsonl")
    ]


def test_a_slurm_container_mounts_the_pictures(cli, data, tmp_path):
    said = dry_run(cli, data, "cluster=slurm", "container=/fsx/trainer.sqsh")
    assert f"{tmp_path}/pictures:{tmp_path}/pictures" in (tmp_path / "results/job/launch/job.sbatch").read_text()
    assert "is a link" not in said


def test_pods_get_small_pictures_with_their_data_and_need_a_volume_for_the_others(cli, data, tmp_path):
    job = ["cluster=k8s", "container=image"]
    dry_run(cli, data, *job)
    sent = b"".join(path.read_bytes() for path in (tmp_path / "results/job/launch").rglob("*") if path.is_file())
    assert base64.b64encode((tmp_path / "pictures/1.png").read_bytes()) in sent

    job += ["cluster.persistent_volume_claims.0.claimName=fsx"]
    mount = "cluster.persistent_volume_claims.0.mountPath"
    assert f"its picture {tmp_path}/pictures/0.png is on no volume" in dry_run(
        cli, data, *job, f"{mount}={data.parent}"
    )
    assert "its picture" not in dry_run(cli, data, *job, f"{mount}={tmp_path}")


def test_the_data_command_and_the_report_show_counts_and_thumbnails(cli, data, model, tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLORTERM", "truecolor")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    shown = cli("data", str(data), model).out
    assert "Images      4 (2 distinct) in 4 examples; 78 tokens, at most 24 each" in shown
    assert "Picture 1: 48 x 32 pixels, 24 tokens" in shown
    assert shown.count("\N{UPPER HALF BLOCK}") == 32 * 11

    run = shutil.copytree(Path(__file__).parents[1] / "reporting/released_run", tmp_path / "results/released")
    summary = cli("data", "--json", str(data), model).json()
    (run / "data_summary.json").write_text(json.dumps(summary))
    page = page_at(Path(cli("report", "released").out.strip()))
    assert page.words("images").endswith("Training 4 2 4 78 24")
    thumbnails = [attributes["src"] for tag, attributes in page.elements if tag == "img"]
    assert thumbnails == [sample["images"][0]["thumbnail"] for sample in summary["samples"]]


@pytest.mark.parametrize("held", ["pillow", "bytes", "datasets"])
def test_pictures_in_memory_are_read(model, held):
    image = draw(0)[0]
    records = [{"question": "What?", "answer": "A shape", "image": encoded(image) if held == "bytes" else image}]
    if held == "datasets":
        import datasets

        records = datasets.Dataset.from_list(records)
    (span,) = examine(launcher.load([model], train=records)).train.examples[0].sequences[0].images
    assert load_image(span.digest).tobytes() == image.tobytes()
