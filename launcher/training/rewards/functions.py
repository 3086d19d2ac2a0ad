"""Rewards that run in the sandbox: the built-in ones, the user's functions, and an environment's own."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from launcher.recipe.schema.techniques.user_code import file_and_name
from launcher.support.errors import Refusal
from launcher.training.generation.episodes import Episode, Group, RewardFailure, Score
from launcher.training.rewards.base import TrainerState
from launcher.training.user_code.pool import SandboxPool
from launcher.training.user_code.sandbox import CallFailed, Sandbox
from launcher.training.user_code.session import Session

REWARDS_KEY = "recipes.technique.rewards"
_MAX_TIMEOUTS_IN_A_ROW = 3  # The step's other groups are then skipped, because the other ranks are waiting.


class FunctionReward:
    """Calls a function once for each group, so that it gets the same lists on any number of ranks.

    With `sandbox_of`, it runs in the process that holds the group's environments.
    """

    def __init__(
        self,
        name: str,
        pattern: str | None,
        sandbox: Sandbox,
        multi_turn: bool = False,
        key: str = REWARDS_KEY,
        sandbox_of: Callable[[Episode], Sandbox] | None = None,
    ) -> None:
        self._name = name
        self._pattern = pattern
        self._sandbox = sandbox
        self._sandbox_of = sandbox_of
        self._multi_turn = multi_turn
        self._timeouts_in_a_row = 0
        try:
            self._load(sandbox)
        except CallFailed as failure:
            raise Refusal(f"{key}: cannot load {name}: {failure.with_location}") from None

    def _load(self, sandbox: Sandbox) -> None:
        sandbox.load(Session.load_reward, self._name, file_and_name(self._name), self._pattern)

    def _trl_arguments(self, group: Group, state: TrainerState) -> dict[str, Any]:
        as_text = group[0].prompt.is_text and not self._multi_turn
        columns = {name: [value] * len(group) for name, value in group[0].prompt.as_columns().items()}
        prompts = [each.prompt.readable_turns for each in group]
        return columns | {
            "prompts": [turns[-1]["content"] if as_text else turns for turns in prompts],
            "completions": [each.turns[0]["content"] if as_text else each.turns for each in group],
            "completion_ids": [each.completion_ids if each.ids else [] for each in group],
            "trainer_state": SimpleNamespace(**state._asdict()),
        }

    def _score_group(self, group: Group, state: TrainerState) -> list[Score]:
        if self._timeouts_in_a_row >= _MAX_TIMEOUTS_IN_A_ROW:
            return [RewardFailure("not tried, since it keeps hanging")] * len(group)
        numbers = [episode.number for episode in group]
        sandbox = self._sandbox_of(group[0]) if self._sandbox_of else self._sandbox
        try:
            self._load(sandbox)
            values = sandbox.call(Session.score, self._name, self._trl_arguments(group, state), numbers)
        except CallFailed as failure:
            self._timeouts_in_a_row += failure.timed_out
            if failure.timed_out or len(group) == 1:
                return [RewardFailure(failure.with_location)] * len(group)
            # One completion may be the cause, and need not cost the others their score.
            return [score for episode in group for score in self._score_group([episode], state)]
        self._timeouts_in_a_row = 0
        return list(values)

    def score(self, groups: Sequence[Group], state: TrainerState) -> list[Score]:
        self._timeouts_in_a_row = 0
        return [score for group in groups for score in self._score_group(group, state)]


class EnvironmentReward:
    """Calls `get_reward` on each episode's environment."""

    def __init__(self, pool: SandboxPool, sandbox_of: Callable[[Episode], Sandbox]) -> None:
        self._pool = pool
        self._sandbox_of = sandbox_of

    def _score_episode(self, episode: Episode) -> Score:
        try:
            return self._sandbox_of(episode).call(Session.environment_reward, episode.number)
        except CallFailed as failure:
            return RewardFailure(failure.with_location)

    def score(self, groups: Sequence[Group], state: TrainerState) -> list[Score]:
        return self._pool.map(self._score_episode, [episode for group in groups for episode in group])
