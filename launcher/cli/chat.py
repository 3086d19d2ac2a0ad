"""`hyperlaunch chat RUN`."""

import logging
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module

from launcher.api import Chat
from launcher.api.attached_images import read_images
from launcher.cli.arguments import run_parser
from launcher.cli.inference_arguments import add_image_flag, add_sampling_flags, parse_and_find_run, sampling_flags
from launcher.support.errors import Refusal
from launcher.support.text import escape_control_characters, terminal_columns

logger = logging.getLogger(__name__)


def _print_wrapped(pieces: Iterable[str], columns: int) -> None:
    """Print text as it comes. A word that reaches the terminal's edge is erased, and moves to the next line."""
    from rich.cells import cell_len

    line = ""
    for piece in pieces:
        for character in escape_control_characters(piece).replace("\t", "    "):
            if character != "\n" and cell_len(line + character) >= columns:
                before, space, word = (line + character).rpartition(" ")
                line = word[:-1] if space and before.strip() else ""
                erase = f"\x1b[{cell_len(line)}D\x1b[K" if line else ""
                print(f"{erase}\n{line}", end="")
                if character == " ":
                    continue
            print(character, end="")
            line = "" if character == "\n" else line + character
        sys.stdout.flush()


def _take_turn(chat: Chat, text: str, attached: list[str]) -> None:
    """Run a command, or answer a message. That takes the pictures out of `attached`."""
    command, _, path = text.partition(" ")
    if command == "/image":
        if not path.strip():
            raise Refusal("Name the picture's file, as in /image cat.png.")
        attached.append(path.strip().strip("'\""))  # A terminal puts quotes around a file that is dropped on it.
        logger.info("The next message has %d picture(s).", len(attached))
        return
    images = attached.copy()
    attached.clear()
    if text == "/clear":
        chat.clear()
        logger.info("The conversation starts again.")
        return
    try:
        if columns := terminal_columns(sys.stdout):
            _print_wrapped(chat.stream(text, images), columns)
        else:
            for piece in chat.stream(text, images):
                print(piece, end="", flush=True)
    finally:
        print(flush=True)
    if chat.truncated:
        logger.warning("The answer was cut off. Raise --max-new-tokens.")


def _converse(chat: Chat, attached: list[str]) -> None:
    with suppress(ImportError):
        import_module("readline")  # It gives `input` line editing and a history.
    logger.info("Type a message. /clear starts again, Ctrl-C stops an answer, and /exit or Ctrl-D ends.")
    while True:
        try:
            text = input("> " if sys.stdout.isatty() else "").strip()
        except EOFError:
            print()
            return
        if text == "/exit":
            return
        try:
            if text:
                _take_turn(chat, text, attached)
        except KeyboardInterrupt:
            logger.info("Stopped. That turn is left out of the conversation.")
        except Refusal as refusal:
            logger.warning("%s", refusal)


def run(arguments: list[str]) -> None:
    parser = run_parser("chat")
    parser.add_argument("--system", metavar="TEXT", help="a system prompt (default: the one that the run trained with)")
    add_image_flag(parser, "a picture for the first message, like /image FILE in the chat")
    add_sampling_flags(parser)
    options, found = parse_and_find_run(parser, arguments)
    read_images(found.folder, options.image)  # A bad one is refused before the model is loaded.
    with found.chat(system_prompt=options.system, **sampling_flags(options)) as chat:
        if sys.stdin.isatty():
            if found.folder.outputs().has_images():
                logger.info("/image FILE attaches a picture to the next message.")
            _converse(chat, options.image)
            return
        for text in filter(None, map(str.strip, sys.stdin)):
            if text == "/exit":
                return
            _take_turn(chat, text, options.image)
