"""Let a real shell expand a command, and catch the launcher's arguments, so that they can run in this process."""

import os
import subprocess

from tests.support.environment import ROOT

_RECORDER = """#!/bin/sh
[ "${0##*/}" = hyperlaunch ] || shift
printf '%s\\0' "$@" '<end>' >> "$CALLS"
"""
_SCRIPTS_READ = ("CLUSTER", "CONTAINER", "EXP_DIR", "TRAIN_DIR", "VAL_DIR", "SAGEMAKER_TRAINING_LAUNCHER_DIR")


def launcher_calls(command, folder):
    tools, calls = folder / ".bin", folder / ".calls"
    tools.mkdir(exist_ok=True)
    calls.write_text("")
    for name in ("hyperlaunch", "python", "python3"):
        (tools / name).write_text(_RECORDER)
        (tools / name).chmod(0o755)
    if not (folder / "launcher_scripts").exists():
        (folder / "launcher_scripts").symlink_to(ROOT / "launcher_scripts")
    environment = {name: value for name, value in os.environ.items() if name not in _SCRIPTS_READ}
    environment |= {"CALLS": str(calls), "PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(["bash", "-ec", command], cwd=folder, env=environment, check=True, stdin=subprocess.DEVNULL)
    return [[word for word in call.split("\0") if word] for call in calls.read_text().split("<end>\0")[:-1]]
