"""What starts and watches a node's workers. Rank and rendezvous come from torchrun's PET_ variables."""

import logging
import os
import shutil
import signal
from collections.abc import Sequence
from typing import NoReturn

from launcher.recipe.schema import Config
from launcher.runs.outputs import Outputs
from launcher.support.errors import EXIT_FAILED, EXIT_REFUSED, EXIT_STOPPED, Refusal
from launcher.training.failures import Whereabouts, record
from launcher.training.signals import on_stop_signal

SECONDS_TO_SAVE = 110  # SageMaker kills the job 120 s after its SIGTERM.


def is_only_node() -> bool:
    return os.environ.get("PET_NNODES", "1") in ("1", "1:1")


def status_after(outputs: Outputs, exit_codes: dict[int, int]) -> int:
    """The node's exit status, from those of its workers that did not succeed, by rank."""
    for rank, code in exit_codes.items():
        if code < 0 and -code != signal.SIGTERM:
            advice = " The usual cause is that the host ran out of memory." if -code == signal.SIGKILL else ""
            name = signal.Signals(-code).name
            record(outputs, Whereabouts("running", rank), name, f"Rank {rank} was killed by {name}.{advice}")
    if failure := outputs.failure():
        return EXIT_REFUSED if failure["error"] == "Refusal" else EXIT_FAILED
    for rank, code in exit_codes.items():
        if code > 0 and code != EXIT_STOPPED:
            record(outputs, Whereabouts("running", rank), "Exit", f"Rank {rank} exited with status {code}.")
            return code
    return EXIT_STOPPED


def run_elastic_agent(config: Config, devices: int, program: Sequence[str]) -> int:
    """torchrun, in this process. `program` is a script, or `-m` and a module, with its arguments."""
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import elastic_launch
    from torch.distributed.run import config_from_args, get_args_parser

    policy = config.recipes.elastic_policy
    options = [f"--nproc-per-node={devices}", f"--max-restarts={policy.max_restarts if policy.is_elastic else 0}"]
    if is_only_node():
        options += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--rdzv-id=alone"]
    elif os.environ.get("PET_RDZV_ENDPOINT"):
        os.environ.setdefault("PET_RDZV_BACKEND", "c10d")
    if policy.is_elastic:  # With the store shared, a node that joins crashes the agents.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    os.environ.setdefault("PET_MASTER_PORT", "29500")
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(SECONDS_TO_SAVE))
    launch_config, command, arguments = config_from_args(get_args_parser().parse_args([*options, *program]))
    launch_config.signals_to_handle = "SIGQUIT"  # torch's own handler gives up on the workers at a second signal.
    # Another node, the one that holds the store included, may still be tokenising or downloading.
    patience = int(config.recipes.trainer.timeout_minutes * 60)
    launch_config.rdzv_configs = {"join_timeout": patience, "read_timeout": patience, **launch_config.rdzv_configs}
    launch_config.rdzv_configs["timeout"] = patience
    # The agent logs a stop, or a peer that exits first, as an error with a traceback. We report failures ourselves.
    for name in ("", ".agent.server.api", ".multiprocessing.api"):
        logging.getLogger(f"torch.distributed.elastic{name}").setLevel(logging.CRITICAL)

    def stop_workers() -> NoReturn:
        raise SignalException("asked to stop", sigval=signal.SIGTERM)

    on_stop_signal(stop_workers)
    outputs = Outputs.of(config)
    try:
        elastic_launch(launch_config, command)(*arguments)
    except SignalException:
        progress = outputs.progress()
        return 0 if progress and progress.state == "finished" else status_after(outputs, {})
    except ChildFailedError as error:
        in_order = sorted(error.failures.items(), key=lambda entry: entry[1].timestamp)
        return status_after(outputs, {rank: failure.exitcode for rank, failure in in_order})
    return 0


def become_hyperpodrun(devices: int, program: Sequence[str]) -> NoReturn:
    """HyperPod's agent gets each node's rank from its operator. By default it would stop workers with SIGKILL."""
    if shutil.which("hyperpodrun") is None:
        raise Refusal("hyperpodrun is not installed. Add hyperpod-elastic-agent to the image.")
    options = [f"--nnodes={os.environ.get('NNODES', '1')}", f"--nproc-per-node={devices}"]
    options += ["--shutdown-signal=SIGTERM", f"--shutdown-timeout={SECONDS_TO_SAVE}"]
    os.execvp("hyperpodrun", ["hyperpodrun", *options, *program])
