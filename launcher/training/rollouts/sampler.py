"""Samples episodes for a step's prompts, with the model's current weights and the generator that the plan chose."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from launcher.data.examples import Dataset, Example, TokenSequence, image_table
from launcher.data.formats.prompts import Prompt
from launcher.data.tokenization.chat_template import load_template
from launcher.data.tokenization.tokenizer import TokenizerFiles
from launcher.planning.vllm_choice import VLLM_TAKES_NO_IMAGES
from launcher.recipe.schema.techniques.rollouts import RolloutConfig
from launcher.support.errors import Refusal
from launcher.training.context import TrainingContext
from launcher.training.generation.episodes import Episode, Group, derive_seed
from launcher.training.generation.generator import Generator, SamplingParams
from launcher.training.generation.model_generator import ModelGenerator
from launcher.training.model_runner import ModelRunner
from launcher.training.objectives.base import ListDataset
from launcher.training.rollouts.rollout_runner import RolloutRunner


def _create_generator(runner: ModelRunner, settings: RolloutConfig, stop_ids: list[int], max_length: int) -> Generator:
    if runner.plan.vllm == "none":
        return ModelGenerator(runner, stop_ids, max_length, settings.rollout_batch_size, settings.gather)
    if runner.source.with_images:
        raise Refusal(f"recipes.technique.vllm: {VLLM_TAKES_NO_IMAGES}. Set it to none.")
    from launcher.training.generation.vllm.create import create_generator

    return create_generator(runner, settings, stop_ids, max_length)


def single_turn_runner(runner: ModelRunner, settings: RolloutConfig) -> RolloutRunner:
    config = runner.context.config
    template = load_template(TokenizerFiles.of(config))
    stop_ids = runner.source.stop_token_ids(template.stop_token_ids)
    return RolloutRunner(template, stop_ids, config.recipes.data.max_length, settings.max_new_tokens)


class RolloutSampler:
    """Owns the generator. Each rank generates whole groups, whose seeds do not depend on the number of ranks."""

    def __init__(
        self, context: TrainingContext, runner: ModelRunner, settings: RolloutConfig, rollouts: RolloutRunner
    ) -> None:
        self._context = context
        self._rollouts = rollouts
        splits = [split for split in (context.data.train, context.data.val) if split is not None]
        one_turn = max(int(split.lengths.max()) for split in splits) + settings.max_new_tokens
        self._max_episode_length = rollouts.max_length if rollouts.tools else min(rollouts.max_length, one_turn)
        self._generator = _create_generator(runner, settings, list(rollouts.stop_ids), self._max_episode_length)

    def longest_episodes(self, count: int) -> Dataset:
        """Return dummy episodes of the greatest possible length, to probe the memory with."""
        length = self._max_episode_length
        sequence = TokenSequence(np.zeros(length, np.int32), loss_mask=np.arange(length) > 0)
        prompts = self._context.data.train
        if len(table := image_table(prompts)):  # It starts with the prompt that has the most image tokens.
            (prompt,) = prompts[int(np.bincount(table["example"], table["tokens"]).argmax())].sequences
            sequence.ids[: len(prompt.ids)] = prompt.ids
            sequence.loss_mask[: len(prompt.ids)] = False
            sequence = replace(sequence, images=prompt.images)
        return ListDataset([Example((sequence,), "the longest possible episode")] * count)

    def _own_groups(self, prompts: Dataset, indices: Sequence[int], step: int, group_size: int) -> dict[int, Group]:
        """Return this rank's groups by their position in the step, with nothing generated yet."""
        seed = self._context.config.recipes.run.seed
        groups = {}
        for position in self._context.mesh.own_indices(len(indices)):
            example = prompts[indices[position]]
            prompt = Prompt.of(example)
            numbers = range(position * group_size, (position + 1) * group_size)
            groups[position] = [Episode(n, prompt, example.origin, derive_seed(seed, step, n)) for n in numbers]
        return groups

    def sample(
        self, prompts: Dataset, indices: Sequence[int], step: int, group_size: int, sampling: SamplingParams
    ) -> list[Group]:
        """Return a group for each prompt, with no rewards. All ranks call it together, and all get every group."""
        own = self._own_groups(prompts, indices, step, group_size)
        with self._generator.generating():
            self._rollouts.run(list(own.values()), self._generator.stream, sampling)
        return list(self._context.mesh.all_gather_dict(own).values())

    def close(self) -> None:
        self._generator.close()
