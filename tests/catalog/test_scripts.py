import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from launcher.recipe.saved import read_saved
from tests.catalog.names import FILES
from tests.catalog.shell import launcher_calls
from tests.support.environment import ROOT
from tests.support.helpers import missing_service

SCRIPTS = sorted((ROOT / "launcher_scripts").glob("*/*.sh"))
FROM_AWS_README = [
    "deepseek/run_llmft_deepseek_r1_distilled_llama_8b_seq4k_gpu_sft_lora.sh",
    "deepseek/run_hf_deepseek_r1_llama_8b_seq8k_gpu_lora.sh",
    "llama/run_hf_llama3_8b_seq8k_gpu_fine_tuning.sh",
]


def test_each_recipe_file_has_an_executable_script():
    assert all(os.access(script, os.X_OK) for script in SCRIPTS)
    words = {word for script in SCRIPTS for word in script.read_text().split()}
    assert [name for name in FILES if f"recipes={name}" not in words] == [], "run `python docs/generate.py`"
    assert all(ROOT / "launcher_scripts" / name in SCRIPTS for name in FROM_AWS_README)


@pytest.mark.slow
def test_shellcheck_passes():
    if not shutil.which("shellcheck"):
        missing_service("shellcheck is not installed")
    subprocess.run(["shellcheck", *SCRIPTS], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_a_script_dry_runs_with_no_variables_set(cli, tmp_path, script):
    (arguments,) = launcher_calls(f"'{script}' dry_run=true", tmp_path)
    result = cli(*arguments)
    assert result.status == 0, result.err
    (saved,) = tmp_path.glob("results/*/recipe.yaml")
    assert read_saved(saved).cluster.type != "local"


@pytest.mark.slow
def test_a_script_passes_its_variables_and_arguments_on_as_they_are(tmp_path):
    variables = {
        "TRAIN_DIR": "/fsx/it's (new)",
        "VAL_DIR": "/fsx/a=b,c",
        "EXP_DIR": "/fsx/my exp",
        "CONTAINER": "acme/image:1",
    }
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [ROOT / "launcher_scripts" / FROM_AWS_README[0], "dry_run=true", "recipes.run.name=my run"]
    subprocess.run(command, env=os.environ | variables | {"CLUSTER": "k8s", "PATH": path}, check=True)
    config = read_saved(tmp_path / "results" / "my run" / "recipe.yaml")
    recipe = config.recipes
    assert [recipe.data.train, recipe.data.val, recipe.exp_manager.exp_dir, config.container] == [*variables.values()]
    assert config.cluster.type == "k8s"
