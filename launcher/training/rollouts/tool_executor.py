"""Runs the user's tools and each episode's environment, several episodes at a time."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from launcher.recipe.schema.techniques.grpo import DEFAULT_TOOL_CONCURRENCY, MtrlConfig
from launcher.recipe.schema.techniques.user_code import file_and_name
from launcher.support.errors import Refusal
from launcher.training.generation.episodes import Episode, Group, derive_seed
from launcher.training.rollouts.tool_calls import ParsedCall
from launcher.training.user_code.pool import SandboxPool
from launcher.training.user_code.sandbox import CallFailed, Sandbox
from launcher.training.user_code.session import Session

logger = logging.getLogger(__name__)


def _may_read_environments(reward: str) -> bool:
    """Return whether a reward's file names TRL's `environments` argument, which it may take from its `**kwargs`."""
    in_file = file_and_name(reward)
    return bool(in_file and Path(in_file[0]).is_file() and b"environments" in Path(in_file[0]).read_bytes())


def _concurrency(settings: MtrlConfig, sandbox: Sandbox) -> int:
    """Return how many processes may run tools. `auto` keeps code that may keep state between calls in one."""
    if settings.tool_concurrency != "auto":
        return settings.tool_concurrency
    in_files = map(file_and_name, [*settings.tool_names, settings.environment or ""])
    if variable := sandbox.call(Session.module_state, [each[0] for each in in_files if each], imports=True):
        logger.warning(
            "Tool calls run one at a time, because %s may keep state between them. If several processes can run "
            "them, set recipes.technique.tool_concurrency=%d. Otherwise set it to 1.",
            variable,
            DEFAULT_TOOL_CONCURRENCY,
        )
        return 1
    return DEFAULT_TOOL_CONCURRENCY


class ToolExecutor:
    """Holds the processes that run tools. `execute` may be called from several threads, for different episodes."""

    def __init__(self, settings: MtrlConfig, sandbox: Sandbox, ranks_on_node: int = 1) -> None:
        self._max_characters = settings.max_tool_characters
        self._factory = file_and_name(settings.environment or "")
        functions = [file_and_name(name) for name in settings.tool_names]

        def load(process: Sandbox) -> None:
            process.load(Session.load_tools, functions, self._factory)

        try:
            load(sandbox)
            self.schemas, self.gives_reward = sandbox.call(
                Session.describe_tools, len(functions), self._factory, imports=True
            )
            concurrency = _concurrency(settings, sandbox)
        except CallFailed as failure:
            raise Refusal(f"recipes.technique.tools or .environment: {failure.with_location}") from None
        if not (self.gives_reward or settings.reward_names):
            raise Refusal("recipes.technique.environment has no get_reward. Add one, or set recipes.technique.rewards.")
        # A reward gets the environments of its group as objects, so they must then live in one process.
        self.rewards_read_environments = bool(self._factory) and any(map(_may_read_environments, settings.reward_names))
        self.pool = SandboxPool(sandbox, load, concurrency, ranks_on_node)
        self._pool_index: dict[int, int] = {}  # By an episode's number.

    def sandbox_of(self, episode: Episode) -> Sandbox:
        """Return the sandbox that holds an episode's environment."""
        return self.pool.at(self._pool_index[episode.number])

    def reset_environments(self, groups: Sequence[Group]) -> None:
        """Replace all environments by new ones for these episodes."""
        if not self._factory:
            return
        for sandbox in self.pool.started:
            with suppress(CallFailed):  # A process that has died holds none.
                sandbox.call(Session.clear_environments)
        together = groups if self.rewards_read_environments else [[each] for group in groups for each in group]
        self._pool_index = {each.number: index for index, episodes in enumerate(together) for each in episodes}
        seeded = [(episode, derive_seed(group[0].seed, "group")) for group in groups for episode in group]
        self.pool.map(lambda pair: self._reset_environment(*pair), seeded)

    def _reset_environment(self, episode: Episode, seed: int) -> None:
        """Create the episode's environment, and append its first observation to the prompt's last turn."""
        prompt = episode.prompt
        columns = prompt.as_columns() | {"prompt": prompt.readable_turns}
        sandbox = self.sandbox_of(episode)
        try:
            observation = sandbox.call(Session.reset_environment, episode.number, self._factory, columns, seed)
        except CallFailed as failure:
            episode.error = f"The environment's reset failed: {failure.with_location}"
            return
        *earlier, last = prompt.turns
        episode.prompt = replace(prompt, turns=[*earlier, last | {"content": last["content"] + observation}])

    def _execute_one(self, sandbox: Sandbox, episode: Episode, call: ParsedCall, seed: int) -> str:
        try:
            if call.error:
                raise CallFailed(call.error)
            result = sandbox.call(Session.call_tool, episode.number, call.name, call.arguments, seed)
        except CallFailed as failure:
            episode.tool_errors += 1
            result = f"Error: {failure}"
        excess = len(result) - self._max_characters
        return f"{result[: self._max_characters]}\n[{excess} more characters were cut]" if excess > 0 else result

    def _sandbox_for_calls(self, episode: Episode) -> AbstractContextManager[Sandbox]:
        return nullcontext(self.sandbox_of(episode)) if self._factory else self.pool.any_idle()

    def execute(self, episode: Episode, calls: list[ParsedCall]) -> list[str]:
        """Return the result of each call, run in order. An error is a result too, for the model to read."""
        seeds = (derive_seed(episode.seed, len(episode.turns), index) for index in range(len(calls)))
        with self._sandbox_for_calls(episode) as sandbox:
            results = [self._execute_one(sandbox, episode, *pair) for pair in zip(calls, seeds, strict=True)]
            if self._factory and not sandbox.call(Session.has_environment, episode.number):
                episode.error = "The environment was lost when a tool crashed or could not be interrupted"
        return results

    def close(self) -> None:
        self.pool.close()
