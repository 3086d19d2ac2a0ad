"""The code that travels with a job, the packages installed at its start, and the image that saves that time."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import venv
import zipfile

import pytest

from launcher.backends.bundle import code_archive, job_requirements
from launcher.support.shipped import TEMPLATES
from tests.backends.helpers import calls_of, container_environment, recording_program
from tests.backends.services import output_of, require
from tests.support.environment import ROOT

ENTRY_POINT = b"import importlib.metadata as m; print('started with', m.version('torch'), m.version('helper'))"


def write_wheel(folder, name, version, *requirements):
    folder.mkdir(exist_ok=True)
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    files = {
        "METADATA": "\n".join(lines + [f"Requires-Dist: {line}" for line in requirements]) + "\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for file, text in files.items():
            wheel.writestr(f"{name}-{version}.dist-info/{file}", text)
    return wheel.filename


@pytest.fixture
def start_in_image(tmp_path):
    """Runs start.py in a bare Python that has pip and the given packages, with wheels/ as its package index."""

    def start(installed, requirements, entry_point=ENTRY_POINT):
        import pip

        venv.create(tmp_path / "image", symlinks=True)
        packages = next(tmp_path.glob("image/lib/python*/site-packages"))
        (packages / "pip").symlink_to(pip.__path__[0])
        for name, version in installed.items():
            zipfile.ZipFile(write_wheel(tmp_path / "installed", name, version)).extractall(packages)
        job = shutil.copytree(TEMPLATES / "job", tmp_path / "job")
        with tarfile.open(job / "code.tar.gz", "w:gz") as archive:
            member = tarfile.TarInfo("launcher/training.py")
            member.size = len(entry_point)
            archive.addfile(member, io.BytesIO(entry_point))
        settings = {"requirements": requirements, "oldest_torch": [2, 11], "reason_file": str(tmp_path / "reason")}
        (job / "start.json").write_text(json.dumps(settings | {"outputs": str(tmp_path)}))
        before = sorted(packages.iterdir())
        env = container_environment(PIP_NO_INDEX="1", PIP_FIND_LINKS=str(tmp_path / "wheels"))
        done = subprocess.run(
            [tmp_path / "image/bin/python", job / "start.py"], env=env, capture_output=True, text=True
        )
        assert sorted(packages.iterdir()) == before
        return done

    return start


@pytest.mark.slow
def test_what_the_image_lacks_is_installed_beside_its_own_torch(tmp_path, start_in_image):
    write_wheel(tmp_path / "wheels", "torch", "2.14")
    write_wheel(tmp_path / "wheels", "helper", "2.0", "torch>=2")
    write_wheel(tmp_path / "wheels", "helper", "3.0", "torch>=2.14")
    done = start_in_image({"torch": "2.11.0a0+nv26", "helper": "1.0"}, ["torch>=2.11", "helper>=2"])
    assert done.stdout.endswith("started with 2.11.0a0+nv26 2.0\n"), done.stderr


@pytest.mark.slow
def test_a_package_that_needs_another_torch_fails_the_job_with_the_reason(tmp_path, start_in_image):
    write_wheel(tmp_path / "wheels", "torch", "2.14")
    write_wheel(tmp_path / "wheels", "helper", "3.0", "torch>=2.14")
    assert start_in_image({"torch": "2.11.0"}, ["torch>=2.11", "helper"]).returncode == 2
    assert "Could not install helper beside torch 2.11.0" in (tmp_path / "reason").read_text()


def test_an_image_that_has_everything_starts_without_pip(start_in_image):
    done = start_in_image({"torch": "2.12.1+cu130", "helper": "2.5"}, ["torch>=2.11", "helper>=2,<3"])
    assert (done.stdout, done.stderr) == ("started with 2.12.1+cu130 2.5\n", "")


@pytest.mark.parametrize(("lost_peer", "step", "status"), [(True, 12, 75), (True, None, 1), (False, 12, 1)])
def test_only_a_peer_lost_in_mid_run_counts_as_a_stop(tmp_path, start_in_image, lost_peer, step, status):
    failure = {"error": "RuntimeError", "phase": "training", "message": "reset", "lost_peer": lost_peer, "step": step}
    (tmp_path / "failure.json").write_text(json.dumps(failure))
    assert start_in_image({}, [], b"raise SystemExit(1)").returncode == status
    assert (tmp_path / "reason").exists() == (status == 1)


def test_too_old_a_torch_is_refused_on_the_node(start_in_image):
    done = start_in_image({"torch": "2.9.1"}, ["torch>=2.11"])
    assert (done.returncode, "has torch 2.9.1; the job needs 2.11" in done.stderr) == (2, True)


@pytest.mark.slow
def test_an_installed_wheel_ships_the_same_code_and_requirements(tmp_path):
    output_of(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    program = (
        "import json, pathlib, launcher.backends.bundle as b; pathlib.Path('code').write_bytes(b.code_archive());"
        "print(json.dumps([b.__file__, b.job_requirements()]))"
    )
    env = container_environment(PYTHONPATH=str(tmp_path / "site"))
    module, requirements = json.loads(subprocess.check_output([sys.executable, "-c", program], env=env, cwd=tmp_path))

    from packaging.requirements import Requirement

    assert module.startswith(str(tmp_path))
    assert set(map(Requirement, requirements)) == set(map(Requirement, job_requirements()))
    with tarfile.open(tmp_path / "code") as from_wheel, tarfile.open(fileobj=io.BytesIO(code_archive())) as from_clone:
        assert from_wheel.getnames() == from_clone.getnames()
        assert {"launcher/training/__main__.py", "launcher/recipes_collection/data/demo.jsonl"} < {
            *from_wheel.getnames()
        }


def test_the_image_script_builds_for_amd64_and_pushes_to_a_new_repository(tmp_path, shims):
    registry = "123456789012.dkr.ecr.us-west-2.amazonaws.com"
    answers = f"""
        if "describe-repositories" in sys.argv:
            sys.exit("RepositoryNotFoundException")
        print("{registry}/team/trainer" if "create-repository" in sys.argv else "password")
    """
    recording_program(shims / "aws", answers)
    keeps = f"""
        import shutil
        if sys.argv[1] == "build":
            shutil.copy(sys.argv[-1] + "/requirements.txt", {str(tmp_path)!r})
        if sys.argv[1] == "login":
            assert sys.stdin.read() == "password\\n"
    """
    docker, script = recording_program(shims / "docker", keeps), TEMPLATES / "image/build.sh"
    image = output_of(script, "team/trainer:v1", "wandb", env={"PYTHON": sys.executable})

    assert image == f"{registry}/team/trainer:v1\n"
    base_login, build, login, push = (call["arguments"] for call in calls_of(docker))
    assert (base_login[-1], login[-1]) == ("763104351884.dkr.ecr.us-west-2.amazonaws.com", registry)
    assert build[:3] == ["build", "--platform", "linux/amd64"]
    assert push == ["push", image.strip()]
    wanted = [line for line in job_requirements() if not line.startswith("torch>")]
    assert (tmp_path / "requirements.txt").read_text().splitlines() == [*wanted, "wandb"]
    require("shellcheck")
    output_of("shellcheck", script, ROOT / ".ci/services")
    assert os.access(ROOT / ".ci/services", os.X_OK)
