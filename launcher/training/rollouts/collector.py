"""Turns a step's prompts into scored groups of episodes."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

from launcher.data.examples import Dataset
from launcher.recipe.schema.techniques.grpo import GrpoConfig, MtrlConfig
from launcher.training.context import TrainingContext
from launcher.training.generation.episodes import Episode, Group
from launcher.training.generation.generator import SamplingParams
from launcher.training.model_runner import ModelRunner
from launcher.training.rewards.background import BackgroundScoring
from launcher.training.rewards.base import TrainerState
from launcher.training.rewards.functions import EnvironmentReward
from launcher.training.rewards.reward_set import RewardSet
from launcher.training.rollouts.sampler import RolloutSampler, single_turn_runner
from launcher.training.rollouts.tool_calls import ToolCallFormat
from launcher.training.rollouts.tool_executor import ToolExecutor
from launcher.training.user_code.sandbox import Sandbox


class RolloutCollector(RolloutSampler):
    """Adds rewards and tools to the sampler. Each rank generates and scores whole groups."""

    def __init__(self, context: TrainingContext, runner: ModelRunner, settings: GrpoConfig) -> None:
        self._sandbox = Sandbox(settings.timeout_seconds)
        rollouts = single_turn_runner(runner, settings)
        environment = sandbox_of = None
        if isinstance(settings, MtrlConfig):
            tools = ToolExecutor(settings, self._sandbox, context.mesh.rank_info.local_world_size)
            rollouts.max_turns = settings.max_turns
            rollouts.tools = tools
            rollouts.tool_format = ToolCallFormat(context.config, rollouts.template, tools.schemas)
            if tools.gives_reward:
                environment = EnvironmentReward(tools.pool, tools.sandbox_of)
            if tools.rewards_read_environments:
                sandbox_of = tools.sandbox_of
        self.rewards = RewardSet(runner, settings, self._sandbox, environment, sandbox_of)
        super().__init__(context, runner, settings, rollouts)  # Last, as a generator takes the memory that is free.

    @contextmanager
    def _generating(self, groups: list[Group], sampling: SamplingParams, scoring: BackgroundScoring) -> Iterator[None]:
        """Generate the episodes: while the block runs if other GPUs generate, and otherwise before it."""
        abandoned = threading.Event()

        def on_ended(episode: Episode) -> None:
            if abandoned.is_set():
                raise CancelledError
            scoring.add(episode)

        generate = partial(self._rollouts.run, groups, self._generator.stream, sampling, on_ended)
        if not self._generator.overlaps_training:
            with self._generator.generating():
                generate()
            yield
            return
        with ThreadPoolExecutor(max_workers=1) as thread, self._generator.generating():
            generation = thread.submit(generate)
            try:
                yield
                generation.result()
            finally:
                abandoned.set()

    @contextmanager
    def collecting(
        self, prompts: Dataset, indices: Sequence[int], step: int, group_size: int, sampling: SamplingParams
    ) -> Iterator[list[Group]]:
        """Collect a scored group for each prompt while the block runs, which must not change the weights.

        All ranks enter and leave together. The list then has every rank's groups.
        """
        own = self._own_groups(prompts, indices, step, group_size)
        groups = list(own.values())
        state = TrainerState(max(step - 1, 0), self._context.schedule.total_steps)
        collected: list[Group] = []
        with closing(BackgroundScoring(groups, partial(self.rewards.score_on_host, state=state))) as scoring:
            with self._generating(groups, sampling, scoring):
                yield collected
            scoring.wait()
        self.rewards.finish(groups, state)
        collected += self._context.mesh.all_gather_dict(own).values()

    def collect(
        self, prompts: Dataset, indices: Sequence[int], step: int, group_size: int, sampling: SamplingParams
    ) -> list[Group]:
        """Return a scored group for each prompt. All ranks call it together, and all get every group."""
        with self.collecting(prompts, indices, step, group_size, sampling) as groups:
            pass
        return groups

    def close(self) -> None:
        if self._rollouts.tools:
            self._rollouts.tools.close()
        self._sandbox.close()
        super().close()
