"""The real SDK against moto, behind a strict check of the API's limits."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from launcher.backends.protocol import State, Status
from launcher.data.model.weights import weights_fingerprint
from launcher.support.store import S3Store, split_uri
from tests.backends import settings
from tests.backends.helpers import (
    TOKEN,
    assert_nowhere_under,
    assert_same_losses,
    awkward_variables,
    run_at,
    variable_overrides,
    write_wheel,
)
from tests.backends.stand_in_aws import aws, request_problems, serving
from tests.backends.stand_in_sagemaker import start_host, upload_model, write_log
from tests.support.helpers import free_port, write_jsonl
from tests.support.images import image_chats

pytestmark = [pytest.mark.slow, pytest.mark.integration, pytest.mark.usefixtures("front")]
KEY = "cluster.sm_jobs_config"
ROLE = "arn:aws:iam::123456789012:role/trainer"
JOB = [
    "cluster=sm_jobs",
    "instance_type=r5.24xlarge",
    "recipes.run.name=job",
    f"{KEY}.role={ROLE}",
    f"{KEY}.wait=false",
]
SCRIPT = [*JOB, "technique=script", f"container={settings.IMAGE}"]


def secrets_of(run):
    return [
        entry
        for entry in aws("secretsmanager").list_secrets()["SecretList"]
        if entry["Name"] == run.folder.record().details["secret"]
    ]


def test_the_uploaded_job_trains_on_two_hosts_and_fetch_brings_the_model(
    cli, tmp_path, submit, front, long_job, local_metrics
):
    layout = ["recipes.trainer.num_nodes=2", "recipes.trainer.strategy=fsdp", "recipes.exp_manager.merge=true"]
    run, request = submit(*JOB, f"container={settings.IMAGE}", *long_job, *layout)
    port = str(free_port())
    for host in [start_host(request, tmp_path, index, PET_MASTER_PORT=port) for index in range(2)]:
        log, _ = host.communicate()
        assert host.returncode == 0, log
    upload_model(request, tmp_path)
    front.states[request["TrainingJobName"]] = {"TrainingJobStatus": "Completed", "SecondaryStatus": "Completed"}

    assert_same_losses(run.metrics(), local_metrics)  # They need no fetch.
    assert not (run.folder.path / "model").exists()
    assert cli("fetch", "job").status == 0
    assert {row["world_size"] for row in run.metrics()} == {2}
    assert (run.folder.path / "model/adapter_model.safetensors").is_file()
    assert (run.folder.path / "merged/config.json").is_file()
    assert cli("status", "job", "--json").json()["state"] == "finished"


def test_a_job_trains_a_model_from_s3_and_its_uncompressed_output_feeds_the_next(
    cli, tmp_path, submit, front, bucket, tiny_job, tiny_model
):
    for path in tiny_model.iterdir():
        S3Store(f"{bucket}/base").write(path.name, path.read_bytes())
    job = [*JOB, f"container={settings.IMAGE}", *tiny_job[1:], f"{KEY}.disable_output_compression=true"]
    run, request = submit(*job, f"model={bucket}/base", "recipes.exp_manager.merge=true")
    assert request["Environment"]["HYPERLAUNCH_CACHE_DIR"] == "/tmp/hyperlaunch"
    host = start_host(request, tmp_path)
    log, _ = host.communicate()
    assert host.returncode == 0, log
    upload_model(request, tmp_path)
    assert cli("fetch", "job").status == 0
    assert not (run.folder.path / "model").exists()  # The job may still be uploading.

    front.states[request["TrainingJobName"]] = {"TrainingJobStatus": "Completed", "SecondaryStatus": "Completed"}
    assert cli("status", "job", "--json").json()["state"] == "finished"
    assert (run.model_path() / "adapter_model.safetensors").is_file()
    assert (run.folder.path / "merged/config.json").is_file() and not (run.model_path() / "merged").exists()
    following = cli(*job, "recipes.run.name=next", f"model={run.folder.record().details['model']}", "dry_run=true")
    assert following.status == 0, following.err
    inputs = run_at(tmp_path, "next").folder.config().recipes.run.inputs
    assert inputs["model_weights"] == weights_fingerprint(run.folder.path / "merged")


@pytest.mark.full
def test_a_reward_file_travels_with_the_job_and_fetch_brings_the_samples(cli, tmp_path, submit, tiny_job):
    (tmp_path / "mine.py").write_text("def length(completions, **_):\n    return [len(each) for each in completions]\n")
    grpo = ["technique=rlvr", "recipes.technique.rewards=[mine.py:length]", "recipes.technique.max_new_tokens=4"]
    run, request = submit(*JOB, f"container={settings.IMAGE}", *tiny_job, *grpo, "recipes.training.max_steps=2")
    (tmp_path / "mine.py").unlink()
    host = start_host(request, tmp_path)
    log, _ = host.communicate()
    assert host.returncode == 0, log
    assert cli("fetch", "job").status == 0
    assert run.metrics()[-1]["rewards/length"] > 0
    assert sorted(path.stem for path in run.folder.path.glob("completions/*")) == ["step-000001", "step-000002"]


def test_pictures_travel_with_the_job(cli, tmp_path, submit, tiny_job, monkeypatch):
    from tests.training.vision_models import save_vision_model

    save_vision_model("idefics3", tmp_path / "model")
    data = write_jsonl(tmp_path / "train.jsonl", image_chats(tmp_path, 3))
    inputs = [f"recipes.model.name_or_path={tmp_path / 'model'}", f"recipes.data.train={data}"]
    run, request = submit(*JOB, f"container={settings.IMAGE}", *tiny_job, *inputs)
    shutil.rmtree(tmp_path / "pictures")
    monkeypatch.setenv("HYPERLAUNCH_CACHE_DIR", str(tmp_path / "empty-cache"))
    host = start_host(request, tmp_path)
    log, _ = host.communicate()
    assert host.returncode == 0, log
    assert "Images: 6 (3 distinct) in 6 examples" in log
    assert cli("fetch", "job").status == 0
    assert run.metrics()[-1]["loss"] > 0


def test_sigterm_the_token_and_awkward_text_reach_the_script(tmp_path, submit, front, monkeypatch):
    script, variables = tmp_path / "it's a $(script).py", awkward_variables(0, count=30)
    script.write_text(
        "import json, os, signal, sys, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: (print('saving'), sys.exit(75)))\n"
        f"json.dump(dict(os.environ), open({str(tmp_path / 'seen.json')!r}, 'w'))\n"
        "print('script is ready', flush=True)\ntime.sleep(600)\n"
    )
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    # pip finds this package only through a variable that is a secret.
    wheel = write_wheel(tmp_path / TOKEN, "helper", "2.0")
    variables |= {"PIP_FIND_LINKS": str(Path(wheel).parent), "PIP_NO_INDEX": "1"}
    job = [*SCRIPT, f"recipes.technique.entry_script={script}", "cluster.pip_packages=[helper]"]
    run, request = submit(*job, *variable_overrides(variables))
    assert TOKEN not in json.dumps(request)
    assert_nowhere_under(run.folder.path, TOKEN)

    host = start_host(request, tmp_path)
    assert any("script is ready" in line for line in host.stdout)
    host.send_signal(signal.SIGTERM)
    assert "saving" in host.stdout.read()
    assert host.wait() == 75
    assert (variables | {"HF_TOKEN": TOKEN}).items() <= json.loads((tmp_path / "seen.json").read_text()).items()

    bucket, prefix = split_uri(request["OutputDataConfig"]["S3OutputPath"])
    record = aws("s3").get_object(Bucket=bucket, Key=f"{prefix}/packages.json")["Body"]
    assert json.load(record)["pins"] == ["helper==2.0"]

    assert secrets_of(run)
    front.states[request["TrainingJobName"]] = {"TrainingJobStatus": "Stopped", "SecondaryStatus": "Stopped"}
    assert run.status().state is State.STOPPED
    assert not secrets_of(run)


def test_the_real_error_becomes_the_failure_reason(tmp_path, submit, bucket, tiny_job):
    aws("s3").put_object(Bucket=bucket[5:], Key="data/chats.jsonl", Body=b'{"messages": [}\n')
    job = [override for override in tiny_job if not override.startswith("recipes.data.train")]
    run, request = submit(*JOB, f"container={settings.IMAGE}", *job, f"{KEY}.inputs.s3.train={bucket}/data/")
    host = start_host(request, tmp_path)
    log, _ = host.communicate()
    assert host.returncode == 2, log
    assert "/opt/ml/input/data/train/chats.jsonl" in (tmp_path / "127.0.0.1/ml/output/failure").read_text()
    run.fetch()
    assert run.folder.outputs().failure()["phase"] == "reading the data"


@pytest.mark.parametrize("capacity", [settings.SPOT, pytest.param(settings.WARM_POOL, marks=pytest.mark.full)])
def test_the_service_gets_what_the_dry_run_wrote(cli, tmp_path, submit, bucket, capacity):
    overrides = [*SCRIPT, *settings.SM_JOBS, *capacity]
    assert cli(*overrides, f"{KEY}.output_path={bucket}/runs", "dry_run=true").status == 0
    written = json.loads((tmp_path / "results/job/launch/request.json").read_text())
    _, sent = submit(*overrides)

    assert sent.pop("TrainingJobName").rpartition("-")[0] == written.pop("TrainingJobName")
    assert [sent["InputDataConfig"].pop()["ChannelName"] for _ in range(2)] == ["sm_drivers", "code"]
    for key in ("ContainerEntrypoint", "ContainerArguments"):
        del sent["AlgorithmSpecification"][key]
    assert {key: value for key, value in sent.items() if value != {}} == written


def test_fetch_keeps_the_subfolders_of_the_logs(submit):
    run, _ = submit(*SCRIPT, f"recipes.technique.entry_script={__file__}")
    names = ("tensorboard/train/events", "tensorboard/eval/events")
    for name in names:
        S3Store(run.folder.record().details["live"]).write(name, name.encode())
    run.fetch()
    assert tuple((run.folder.path / name).read_text() for name in names) == names


def test_the_front_rejects_what_moto_would_accept(submit):
    _, request = submit(*SCRIPT)
    request |= {"TrainingJobName": "under_score", "Environment": {"LONG": "x" * 513}}
    assert [problem.split()[0] for problem in request_problems("sagemaker", "CreateTrainingJob", request)] == [
        "request.TrainingJobName",
        "request.Environment.LONG",
    ]


def test_the_image_and_the_bucket_are_looked_up(cli, front, monkeypatch):
    def registry(_, body, __):
        if body["imageIds"] == [{"imageTag": "2.12-cu130-amzn2023-sagemaker"}] and body["registryId"] == "763104351884":
            return 200, {"imageDetails": [{}]}
        return 400, {"__type": "ImageNotFoundException", "message": "no such tag"}

    with serving(registry) as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL_ECR", address)
        no_cpu_image = cli(*JOB, "technique=script")
        result = cli(*JOB, "technique=script", "instance_type=g5.xlarge")
    assert (no_cpu_image.status, "Set container" in no_cpu_image.err) == (2, True)
    assert result.status == 0, result.err
    [request] = front.requests.values()
    image = "763104351884.dkr.ecr.us-west-2.amazonaws.com/pytorch:2.12-cu130-amzn2023-sagemaker"
    assert request["AlgorithmSpecification"]["TrainingImage"] == image
    assert request["OutputDataConfig"]["S3OutputPath"] == "s3://sagemaker-us-west-2-123456789012/hyperlaunch/job"


def test_without_a_role_the_launch_is_refused(cli):
    result = cli(*SCRIPT, f"{KEY}.role=null")
    assert (result.status, f"{KEY}.role" in result.err) == (2, True)


def test_a_zero_quota_says_what_to_request_and_leaves_no_secret(cli, front, bucket, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    before = len(aws("secretsmanager").list_secrets()["SecretList"])
    message = "The account-level service limit 'ml.r5.24xlarge for training job usage' is 0 Instances"
    front.errors.append(("CreateTrainingJob", "ResourceLimitExceeded", message))
    result = cli(*SCRIPT, f"{KEY}.output_path={bucket}")
    assert result.status == 1
    assert "Request a higher 'ml.r5.24xlarge for training job usage' in the Service Quotas console" in result.err
    assert len(aws("secretsmanager").list_secrets()["SecretList"]) == before


def test_wait_follows_the_job_and_fails_with_its_reason(cli, front, bucket):
    front.first_state = {"TrainingJobStatus": "Failed", "FailureReason": "AlgorithmError: no such column, exit code: 2"}
    result = cli(*SCRIPT, f"{KEY}.output_path={bucket}", f"{KEY}.wait=true")
    assert (result.status, "job failed: no such column" in result.err) == (1, True)


def test_a_job_waits_logs_is_cancelled_and_resumes_from_the_same_checkpoints(cli, submit, front):
    run, request = submit(*SCRIPT)
    name, recipe = request["TrainingJobName"], run.folder.launch_dir / "job/recipe.yaml"
    front.states[name]["SecondaryStatus"] = "Pending"
    front.errors.append(("DescribeTrainingJob", "ThrottlingException", "Rate exceeded"))
    assert run.status() == Status(State.PENDING, "waiting for capacity")
    assert not front.errors

    lines = run.logs(follow=True)
    assert next(lines) == "SageMaker: waiting for capacity"
    front.states[name]["SecondaryStatus"] = "Training"
    write_log(name, "algo-1", ["one"])
    write_log(name, "algo-2", ["two"])
    assert [next(lines), next(lines)] == ["[algo-1] one", "[algo-2] two"]

    assert cli("cancel", "job").status == 0
    assert run.status() == Status(State.RUNNING, "stopping")
    write_log(name, "algo-1", ["saved"])
    front.states[name] = {"TrainingJobStatus": "Stopped", "SecondaryStatus": "Stopped"}
    assert list(lines) == ["[algo-1] saved"]

    checkpoints = next(line for line in recipe.read_text().splitlines() if "checkpoint_dir: s3://" in line)
    assert cli("resume", "job").status == 0
    assert len(front.requests) == 2
    assert checkpoints in recipe.read_text()
    assert "[algo-1] saved" in cli("logs", "job").out


def test_logs_are_paged_past_empty_pages_and_throttling(submit, monkeypatch):
    run, request = submit(*SCRIPT)
    pages = {None: (["a"], "1"), "1": ([], "2"), "2": (["b"], "3"), "3": ([], "3")}
    throttled = []

    def cloudwatch(operation, body, _):
        if operation == "DescribeLogStreams":
            stream = {"logStreamName": f"{request['TrainingJobName']}/algo-1-1"}
            return 200, {"logStreams": [stream]} if "nextToken" in body else {"logStreams": [], "nextToken": "more"}
        if body.get("nextToken") == "2" and not throttled:
            throttled.append(True)
            return 400, {"__type": "ThrottlingException", "message": "Rate exceeded"}
        messages, token = pages[body.get("nextToken")]
        return 200, {"events": [{"timestamp": 1, "message": text} for text in messages], "nextForwardToken": token}

    with serving(cloudwatch) as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL_CLOUDWATCH_LOGS", address)
        assert list(run.logs()) == ["a", "b"]
    assert throttled
