"""GPU time is too scarce to find a stale name in the benchmark, or a missing wheel, on the GPU machine."""

import re
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from benchmarks.offline_wheels import PACKAGES, pinned
from launcher.backends.bundle import job_requirements
from tests.support.environment import ROOT


def test_each_requirement_of_a_job_has_an_offline_wheel_or_is_asked_of_the_gpu_machine():
    asked = {
        "torch",
        "numpy",
        "pyarrow",
        "matplotlib",
        "pillow",
        "psutil",
        "pyyaml",
        "rich",
        "jinja2",
        "tokenizers",
        "safetensors",
    }
    only_for_aws = {"boto3"}
    assert {Requirement(line).name for line in job_requirements()} - asked - only_for_aws - set(PACKAGES) == set()


@pytest.mark.slow
@pytest.mark.integration
def test_the_large_model_benchmark_runs_on_a_cpu():
    command = [sys.executable, "-m", "benchmarks.gpu", "--rehearse", "--parts", "large"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(r"^(\w+), ours +\d+", done.stdout, re.MULTILINE) == ["lora", "qlora"], done.stdout


def test_the_tested_kernel_libraries_are_versions_that_the_extras_allow():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for wanted in map(Requirement, [*extras["recurrent"], *extras["fp8"]]):
        (pin,) = pinned([wanted.name])
        assert pin.partition("==")[2] in wanted.specifier
