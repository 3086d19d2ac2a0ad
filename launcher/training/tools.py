"""`python -m launcher.training.tools`: the work of the `generate` and `export` commands, which needs torch."""

import json
import logging
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from launcher.data.examples import ImageSpan
from launcher.data.images.markers import with_markers
from launcher.runs.export_options import ExportOptions
from launcher.runs.folder import RunFolder
from launcher.support.errors import EXIT_FAILED, EXIT_REFUSED, Failure, Refusal, wants_traceback
from launcher.support.logs import log_to, redact
from launcher.training.outputs.formats import export_model, trained_model, training_dtype
from launcher.training.outputs.inputs import require_same_base
from launcher.training.outputs.sample import ExportedModel

logger = logging.getLogger("launcher.training.tools")


def generate(
    folder: RunFolder,
    prompt: str | None,
    max_new_tokens: int,
    temperature: float,
    base: bool,
    images: Sequence[str] = (),
) -> None:
    """Answer `prompt`, or else each line of standard input. `images` are the digests of each one's pictures."""
    config = folder.config()
    if base:
        require_same_base(config, folder.outputs(), with_tokenizer=False)
    with trained_model(folder, None, training_dtype(folder), beside=folder.outputs().model_dir) as (trained, _):
        model = ExportedModel(config, trained, tuned=not base, with_images=folder.outputs().has_images())
    system_prompt = config.recipes.data.system_prompt
    system = [{"role": "system", "content": system_prompt}] if system_prompt else []
    if prompt is None and sys.stdin.isatty():
        logger.info("Type a prompt and press Enter. Ctrl-D ends.")
    for text in [prompt] if prompt is not None else filter(None, map(str.strip, sys.stdin)):
        spans: tuple[ImageSpan, ...] = ()
        if config.recipes.technique.data_kind == "text":
            ids = model.tokenizer(text)["input_ids"]
        else:
            messages: list[Any] = [*system, {"role": "user", "content": with_markers(text, images)}]
            ids, spans = model.encode_chat(messages, [], config.recipes.model.chat_template_kwargs)
        sys.stdout.write(model.generate(ids, max_new_tokens, temperature, spans) + "\n")
        sys.stdout.flush()


def export(folder: RunFolder, step: int | None, output: str, **options: Any) -> None:
    """Export the finished model, or a checkpoint, by default the latest valid one. See `ExportOptions`."""
    export_model(folder, step, Path(output), ExportOptions(**options))


def _report(message: str, error_files: list[str]) -> None:
    if not error_files or wants_traceback():
        logger.error("%s", message, exc_info=wants_traceback())
    for path in error_files:
        Path(path).write_bytes(redact(message).encode(errors="backslashreplace"))


def main(arguments: list[str]) -> int:
    """Take a tool, a run folder and the options as JSON. If a file is named too, an error's message goes there."""
    tool, run, options, *error_files = arguments
    log_to(sys.stderr)
    for number in (signal.SIGTERM, signal.SIGHUP):  # Unwind, so that a half-written folder is removed.
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda *_: sys.exit(EXIT_FAILED))
    try:
        command: Callable[..., None] = generate if tool == "generate" else export
        command(RunFolder(Path(run)), **json.loads(options))
    except Refusal as refusal:
        _report(str(refusal), error_files)
        return EXIT_REFUSED
    except Exception as error:
        _report(str(error) if isinstance(error, Failure) else f"{type(error).__name__}: {error}", error_files)
        return EXIT_FAILED
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
