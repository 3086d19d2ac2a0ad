"""Running `generate` and `export` in a child process, because they need torch and the launcher never imports it."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from launcher.api.attached_images import Pictures, read_images
from launcher.backends.local import require_training_packages
from launcher.data.images.markers import with_markers
from launcher.runs.folder import RunFolder
from launcher.support.errors import EXIT_REFUSED, Failure, Refusal
from launcher.support.resources import child_python_path


def _run_child(arguments: list[str], *, capture: bool) -> tuple[int, str]:
    """Run `launcher.training.tools`. Returns its exit status, and its standard output if that is captured."""
    environment = os.environ | {"PYTHONPATH": child_python_path()} | ({"PYTHONIOENCODING": "utf-8"} if capture else {})
    command = [sys.executable, "-P", "-m", "launcher.training.tools", *arguments]
    child = subprocess.run(command, env=environment, stdout=subprocess.PIPE if capture else None, check=False)
    return child.returncode, (child.stdout or b"").decode()


def run_tool(tool: str, folder: RunFolder, *, capture: bool = False, **options: object) -> str:
    """Run a tool, and raise its Refusal or Failure here. With `capture`, return what it would have printed."""
    require_training_packages()
    with tempfile.NamedTemporaryFile() as error_file:
        status, output = _run_child([tool, str(folder.path), json.dumps(options), error_file.name], capture=capture)
        error = Path(error_file.name).read_bytes().decode()
    if status == EXIT_REFUSED:
        raise Refusal(error)
    if status:
        raise Failure(error or f"`{tool}` ended with status {status}. It was stopped, or ran out of memory.")
    return output


def generate(
    folder: RunFolder,
    prompt: str | None,
    max_new_tokens: int,
    temperature: float,
    base: bool,
    *,
    capture: bool,
    images: Pictures = (),
) -> str:
    """Answer `prompt`, or else each line of standard input. Each gets all of `images`."""
    if max_new_tokens < 1 or not temperature >= 0:
        raise Refusal("--max-new-tokens must be at least 1, and --temperature at least 0.")
    options = {"prompt": prompt, "max_new_tokens": max_new_tokens, "temperature": temperature, "base": base}
    digests = read_images(folder, images)
    if prompt is not None:
        with_markers(prompt, digests)  # It refuses a wrong count before the model is loaded.
    return run_tool("generate", folder, capture=capture, images=digests, **options).removesuffix("\n")
