"""Time and peak memory of `hyperlaunch diagnose` on logs of 1 GB, each with one error near its end.

python benchmarks/diagnose_scale.py [--megabytes 1000] [SHAPE ...]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

ERROR = "[rank3]: OSError: [Errno 28] No space left on device\n"
AFTER = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:\n"
BLOCK_BYTES = 10**7


def training(step: int) -> str:
    rank, loss = step % 8, random.uniform(0.1, 3)
    return random.choice(
        [
            f"[rank{rank}]: {{'loss': {loss:.4f}, 'grad_norm': {loss / 3}, 'learning_rate': 1e-05, 'epoch': 0.3}}\n",
            f"ip-10-0-1-{rank}:{step}:77 [{rank}] NCCL INFO Channel 0{rank}/0 : 1[1] -> 0[0] via P2P/CUMEM\n",
            f"\x1b[32m2026-01-05 10:{step % 60:02}:07 | INFO | Saving model checkpoint to /fsx/out/{step}\x1b[0m\n",
            f" {step % 100}%|████▍     | {step}/900000 [12:01<3:11:09, {loss:.2f}s/it]\r",
        ]
    )


SHAPES: dict[str, Callable[[int], str]] = {
    "training": training,
    "one_line": lambda step: f"{step} ",
    "all_errors": lambda step: f"[rank{step % 8}]: RuntimeError: Connection closed by peer [10.0.0.2]:{step}\n",
}


def write_log(path: Path, line: Callable[[int], str], megabytes: int) -> None:
    block, step = bytearray(), 0
    while len(block) < BLOCK_BYTES:
        block += line(step := step + 1).encode()
    with path.open("wb") as file:
        for _ in range(megabytes * 10**6 // BLOCK_BYTES):
            file.write(block)
        file.write((ERROR + AFTER).encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=[*SHAPES])
    parser.add_argument("--megabytes", type=int, default=1000)
    options = parser.parse_args()
    for shape in options.shapes:
        with tempfile.TemporaryDirectory() as scratch:
            write_log(log := Path(scratch, "job.log"), SHAPES[shape], options.megabytes)
            command = [sys.executable, str(Path(__file__).parent.parent / "main.py"), "diagnose", str(log), "--json"]
            started, child = time.perf_counter(), subprocess.Popen(command, stdout=subprocess.PIPE)
            assert child.stdout
            kinds = [finding["kind"] for finding in json.load(child.stdout)["findings"]]
            usage = os.wait4(child.pid, 0)[2]
        print(
            f"{shape:<12}{time.perf_counter() - started:6.1f} s, {usage.ru_utime + usage.ru_stime:6.1f} s of CPU, "
            f"{usage.ru_maxrss / 1024:4.0f} MiB at most, load {os.getloadavg()[0]:.1f}: {kinds}"
        )


if __name__ == "__main__":
    main()
