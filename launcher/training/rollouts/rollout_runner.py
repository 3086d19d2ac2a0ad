"""Generates episodes turn by turn, and runs an episode's tool calls while the others are still being generated.

All episodes that are still active start their next turn together, so that no batch depends on how long a tool took.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from itertools import chain

from launcher.data.tokenization.chat_template import ChatTemplate
from launcher.data.tokenization.rendering import render_prompt_with_images
from launcher.data.tokenization.reshaping import THOUGHT_CLOSE, THOUGHT_OPEN
from launcher.training.generation.episodes import Episode, Group, derive_seed
from launcher.training.generation.generator import Completion, GenerationRequest, SamplingParams
from launcher.training.rollouts.tool_calls import ParsedCall, ToolCallFormat, assistant_turn, tool_turns
from launcher.training.rollouts.tool_executor import ToolExecutor

Stream = Callable[[Sequence[GenerationRequest], SamplingParams], Iterable[Completion]]
# GPT-OSS and Gemma 4 separate reasoning from the answer by special tokens alone. Rewards get the usual tags instead.
_GPT_OSS_CHANNELS = re.compile(
    r"(?s)(?:<\|channel\|>analysis<\|message\|>(.*?)<\|end\|><\|start\|>assistant)?<\|channel\|>final<\|message\|>(.*)"
)
_GEMMA_CHANNELS = re.compile(f"(?s)(?:{re.escape(THOUGHT_OPEN)})?(.*?){re.escape(THOUGHT_CLOSE)}(.*)")


def with_think_tags(text: str) -> str | None:
    """Convert an answer that has reasoning channels, decoded with its special tokens. None for any other answer."""
    if channels := _GPT_OSS_CHANNELS.fullmatch(text) or _GEMMA_CHANNELS.fullmatch(text):
        return f"<think>{channels[1]}</think>{channels[2]}" if channels[1] else channels[2]
    return None


@dataclass
class RolloutRunner:
    """Fills in the tokens and turns of episodes. Without `tools` and `tool_format`, each has one turn."""

    template: ChatTemplate
    stop_ids: Collection[int]
    max_length: int
    max_new_tokens: int  # In one turn.
    max_turns: int = 1
    tools: ToolExecutor | None = None
    tool_format: ToolCallFormat | None = None

    def run(
        self,
        groups: Sequence[Group],
        stream: Stream,
        sampling: SamplingParams,
        on_ended: Callable[[Episode], None] = lambda episode: None,
    ) -> None:
        """Generate all episodes with a generator's `stream`, and pass each to `on_ended` as soon as it has ended."""
        if not (self.tools and self.tools.pool.size == 1):
            self._run_turns(groups, stream, sampling, on_ended)
            return

        # Tools and rewards may share state in their one process, so the order of their calls must not depend on timing.
        def in_order(requests: Sequence[GenerationRequest], sampling: SamplingParams) -> list[Completion]:
            return sorted(stream(requests, sampling), key=lambda completion: completion.request_index)

        self._run_turns(groups, in_order, sampling, lambda episode: None)
        for episode in chain.from_iterable(groups):
            on_ended(episode)

    def _run_turns(
        self, groups: Sequence[Group], stream: Stream, sampling: SamplingParams, on_ended: Callable[[Episode], None]
    ) -> None:
        if self.tools:
            self.tools.reset_environments(groups)
        for group in groups:
            self._add_prompts(group)
        active = []
        for episode in chain.from_iterable(groups):
            if episode.error:
                on_ended(episode)
            else:
                active.append(episode)
        threads = ThreadPoolExecutor(self.tools.pool.size if self.tools else 1)
        try:
            for turn in range(1, self.max_turns + 1):
                running: dict[Future[list[str]], tuple[Episode, list[ParsedCall]]] = {}
                for completion in stream([self._request(episode, turn) for episode in active], sampling):
                    episode = active[completion.request_index]
                    calls = self._add_turn(episode, completion)
                    if calls and self.tools:
                        running[threads.submit(self.tools.execute, episode, calls)] = (episode, calls)
                    else:
                        on_ended(episode)
                continuing = set()
                for future in as_completed(running):
                    episode, calls = running[future]
                    if self._add_results(episode, calls, future.result(), is_last_turn=turn == self.max_turns):
                        continuing.add(episode.number)
                    else:
                        on_ended(episode)
                active = [episode for episode in active if episode.number in continuing]
        finally:
            threads.shutdown(cancel_futures=True)

    def _add_prompts(self, group: Group) -> None:
        first = group[0]
        for episode in group:
            if episode is not first and episode.prompt is first.prompt:
                ids, images = first.ids, first.images
            else:
                tools = self.tools.schemas if self.tools else None
                ids, images = render_prompt_with_images(episode.prompt, self.template, tools)
            episode.image_spans = [(span.digest, span.start, span.stop) for span in images]
            episode.extend(ids, sampled=False)
            if len(ids) >= self.max_length:
                episode.error = f"With its tools the prompt has {len(ids)} tokens. Raise recipes.data.max_length"

    def _request(self, episode: Episode, turn: int) -> GenerationRequest:
        max_tokens = min(self.max_new_tokens, self.max_length - len(episode.ids))
        return GenerationRequest(tuple(episode.ids), max_tokens, derive_seed(episode.seed, turn), images=episode.images)

    def _decode(self, ids: list[int]) -> str:
        tokenizer = self.template.tokenizer
        text = with_think_tags(tokenizer.decode(ids))
        return str(tokenizer.backend.decode(ids, skip_special_tokens=True)) if text is None else text

    def _add_turn(self, episode: Episode, completion: Completion) -> list[ParsedCall]:
        """Add the model's turn, and return its tool calls."""
        sampled = completion.ids
        episode.truncated = sampled[-1] not in self.stop_ids
        calls: list[ParsedCall] = []
        if episode.truncated:
            text = self._decode(sampled)
        elif self.tool_format:
            text, calls = self.tool_format.parse(episode.ids, sampled)
        else:
            text = self._decode(sampled[:-1])
        episode.extend(sampled, sampled=True)
        episode.sampler_log_probs += completion.log_probs
        episode.turns.append(assistant_turn(text, calls))
        return calls

    def _add_results(
        self, episode: Episode, calls: list[ParsedCall], results: list[str], *, is_last_turn: bool
    ) -> bool:
        """Add the results of a turn's tool calls. Returns whether the episode continues."""
        assert self.tool_format
        episode.turns += tool_turns(calls, results)
        result_ids = self.tool_format.encode_results(calls, results, episode.prompt.template_kwargs)
        episode.truncated = is_last_turn or len(episode.ids) + len(result_ids) >= self.max_length
        if episode.truncated or episode.error:
            return False
        episode.extend(result_ids, sampled=False)
        return True
