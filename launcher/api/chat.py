"""`Chat`: a conversation with a run's model."""

import logging
from collections import deque
from collections.abc import Iterator
from typing import Self

from launcher.api.attached_images import Pictures, read_images
from launcher.api.model_process import ModelProcess
from launcher.data.images.markers import with_markers
from launcher.runs.folder import RunFolder
from launcher.runs.inference import ModelInput, Request, Sampling
from launcher.support.errors import Refusal

logger = logging.getLogger(__name__)


class Chat:
    """A conversation, from `Run.chat`. The model stays loaded until `close`, or the end of a `with` block."""

    def __init__(self, model: ModelProcess, sampling: Sampling, system_prompt: str | None, run: RunFolder) -> None:
        self._run = run
        self._model = model
        self._sampling = sampling
        self._system_prompt = system_prompt
        self._requests = 0
        self._last_answer = ""
        self.truncated = False  # Whether the last answer was cut off by a limit on tokens.
        self.messages: list[dict[str, str]] = []  # The conversation so far, which the caller may edit.
        self.clear()

    def clear(self) -> None:
        """Start a new conversation, with the same system prompt."""
        self.messages = [] if self._system_prompt is None else [{"role": "system", "content": self._system_prompt}]

    def stream(self, text: str, images: Pictures = ()) -> Iterator[str]:
        """Yield the answer in pieces, as it is generated. A turn that is not read to its end is forgotten.

        `images` are paths, files' bytes or Pillow images. They replace the text's `<image>` tags, or open it.
        """
        if not isinstance(text, str) or not text.strip():
            raise Refusal("A message must be a text that is not empty.")
        content = with_markers(text.encode(errors="replace").decode(), read_images(self._run, images))
        question = {"role": "user", "content": content}
        self._requests += 1
        number = self._requests
        request = Request([ModelInput([*self.messages, question], number)], self._sampling, stream=True)
        try:
            (answer,) = yield from self._model.stream(request)
        finally:
            if number == self._requests:  # A stream that was abandoned may be closed during a later one.
                self._model.cancel_answer()
        if answer.problem:
            raise Refusal(f"The conversation cannot go on: {answer.problem}. Clear it, or send a shorter message.")
        self._last_answer = answer.text
        self.truncated = answer.truncated
        _, end_of_reasoning, reply = answer.text.rpartition("</think>")  # Later turns do not get the reasoning.
        self.messages += [question, {"role": "assistant", "content": reply.lstrip() if end_of_reasoning else reply}]

    def send(self, text: str, images: Pictures = ()) -> str:
        """Return the whole answer."""
        deque(self.stream(text, images), maxlen=0)
        if self.truncated:
            logger.warning("The answer was cut off. Raise max_new_tokens.")
        return self._last_answer

    def close(self) -> None:
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
