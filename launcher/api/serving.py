"""`Server`: a run's model behind an OpenAI-compatible API, served by vLLM, transformers or llama.cpp."""

import atexit
import http.client
import ipaddress
import logging
import os
import shlex
import signal
import socket
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Self

from launcher.api.server_commands import LLAMA_CPP, TRANSFORMERS, ServerProgram
from launcher.runs.folder import RunFolder
from launcher.runs.model_card import GGUF_HAS_NO_TOWER
from launcher.support.errors import Failure, Refusal, refusing_os_errors

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_STOP_SECONDS = 15
_ENVIRONMENT = {
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",  # transformers' command line would ask PyPI.
    "VLLM_HOST_IP": "127.0.0.1",  # For the connections between vLLM's own processes.
}
# The servers' workers have sockets in TMPDIR. A socket's path is at most 107 bytes, and transformers hangs past that.
_MAX_TMPDIR_BYTES = 60
_OWN_FLAGS = ("--host", "--port")
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Server:
    """A server that is ready, from `Run.serve`. It runs until `close`, the end of a `with` block, or Python's exit."""

    def __init__(self, process: "subprocess.Popen[bytes]", cleanup: ExitStack, url: str, model: str, name: str) -> None:
        self.url = url  # The `base_url` for an OpenAI client.
        self.model = model  # The `model` to ask for.
        self.name = name  # vllm, transformers or llama.cpp.
        self._process = process
        self._cleanup = cleanup
        self._is_closed = False
        atexit.register(self.close)  # This also keeps it alive, so `run.serve().url` works without a variable.

    def wait(self) -> None:
        """Block until the server ends, and raise Failure if it failed."""
        if (status := self._process.wait()) and not self._is_closed:
            raise Failure(f"The {self.name} server ended with status {status}. Its log is above.")

    def close(self) -> None:
        """Stop the server, and delete the model that was exported for it."""
        self._is_closed = True
        atexit.unregister(self.close)
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _server_environment() -> dict[str, str]:
    environment = _ENVIRONMENT | os.environ
    if len(os.fsencode(tempfile.gettempdir())) > _MAX_TMPDIR_BYTES:
        environment["TMPDIR"] = "/tmp"
    return environment


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """End a server, and the workers that it started."""
    process.terminate()
    try:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _free_address(host: str, port: int) -> tuple[str, int]:
    """Return the IP address and the port to listen on, after checking that nothing else does. Port 0 picks any."""
    if not 0 <= port <= 65535:
        raise Refusal(f"The port must be from 0 to 65535, not {port}.")
    with refusing_os_errors(f"Cannot listen on {host}, port {port}", "Choose another --host or --port."):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
            return probe.getsockname()[0], probe.getsockname()[1]


def _is_healthy(host: str, port: int) -> bool:
    with suppress(OSError, http.client.HTTPException), closing(http.client.HTTPConnection(host, port, 5)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == http.client.OK
    return False


def _exported_model(path: Path) -> Path:
    """Return the GGUF file or the merged model's folder that a path names."""
    if (path / "config.json").is_file() or (path.is_file() and path.suffix == ".gguf"):
        return path
    files = sorted(path.glob("*.gguf"))
    if len(files) > 1:
        raise Refusal(f"{path} has several GGUF files. Name one: {', '.join(file.name for file in files)}.")
    if not files:
        raise Refusal(f"{path} is neither a merged model nor a GGUF file. `hyperlaunch export` writes those.")
    return files[0]


def serve(
    run: RunFolder,
    export: Callable[[Path, str], object],
    *,
    server: str,
    model: Path | None,
    host: str,
    port: int,
    server_args: Sequence[str],
) -> Server:
    """Start a server, and wait until it answers. Without a `model`, `export(folder, format)` writes one first."""
    config = run.config()
    name = run.path.name
    if isinstance(server_args, str) or any(each.partition("=")[0] in _OWN_FLAGS for each in server_args):
        raise Refusal("The server's own arguments are a list, without --host and --port. Give those to serve itself.")
    model = model and _exported_model(model)
    program = ServerProgram.choose(server, model)
    if run.outputs().has_images() and program.name == LLAMA_CPP and model:  # An export says so itself.
        logger.warning(GGUF_HAS_NO_TOWER)
    host, port = _free_address(host or "127.0.0.1", port)
    if not ipaddress.ip_address(host).is_loopback:
        logger.warning("Anyone who can reach %s, port %d, can use the model: we add no authentication.", host, port)
    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="hyperlaunch-serve-")))
        if model is None:
            logger.info("Exporting %s to a temporary folder. To skip that, give an earlier export as --model.", name)
            export(scratch / "export" / name, "gguf" if program.name == LLAMA_CPP else "merged")
            model = _exported_model(scratch / "export" / name)
            _free_address(host, port)  # Or another program's answer would pass for this server's.
        links = scratch / "links"
        links.mkdir()
        (links / name).symlink_to(model)
        command = [*program.command(config, model, name, host, port), *server_args]
        logger.info("Starting %s", shlex.join(command))
        process = subprocess.Popen(
            command,
            cwd=links if program.name == TRANSFORMERS else None,
            env=_server_environment(),
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # Its workers can then be stopped with it, and a notebook's interrupt spares it.
        )
        cleanup.callback(_stop, process)
        host = _LOOPBACK_FOR.get(host, host)
        while not _is_healthy(host, port):
            with suppress(subprocess.TimeoutExpired):
                status = process.wait(_POLL_SECONDS)
                raise Failure(f"The {program.name} server ended with status {status} as it started. Its log is above.")
        url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
        return Server(process, cleanup.pop_all(), url, name, program.name)
