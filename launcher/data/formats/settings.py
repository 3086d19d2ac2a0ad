"""The settings that decide how a split is read."""

from dataclasses import dataclass, field, replace
from typing import Any

from launcher.data.files.csv_reader import normalize_name
from launcher.data.images.sources import ImageSettings
from launcher.data.model.adapter import system_prompt_of, template_kwargs_of
from launcher.recipe.schema.config import Config
from launcher.recipe.schema.data import Columns
from launcher.recipe.schema.recipe import ResolvedEvaluation
from launcher.recipe.schema.techniques.base import DataKind


@dataclass(frozen=True)
class ReadSettings:
    """Everything that decides a split's examples, apart from its files and the tokenizer."""

    technique: str = field(compare=False)  # Its name, only for messages.
    kind: DataKind
    columns: Columns
    ignore_columns: tuple[str, ...]  # Normalized.
    system_prompt: str | None
    template_kwargs: tuple[tuple[str, Any], ...]
    encoding: str | None
    limit: int | None
    max_length: int
    overlong: str
    must_use_columns: bool  # With several files, `columns` may be meant for only some.
    images: ImageSettings = field(default_factory=ImageSettings)
    # The rest concerns only prompts.
    max_new_tokens: int = 0
    multi_turn: bool = False
    rewards_needing_an_answer: tuple[str, ...] = ()
    for_metrics: bool = False  # The prompts are for an evaluation's metrics, and not for rewards.

    @classmethod
    def of(cls, config: Config, split: str, file_count: int) -> "ReadSettings":
        data = config.recipes.data
        technique = config.recipes.technique
        rollouts = technique.compute_profile().rollouts
        return cls(
            technique=technique.name,
            kind=technique.data_kind,
            columns=data.columns,
            ignore_columns=tuple(map(normalize_name, data.ignore_columns)),
            system_prompt=system_prompt_of(config),
            template_kwargs=tuple(template_kwargs_of(config).items()),
            encoding=data.encoding,
            limit=data.limit if split == "train" else None,
            max_length=data.max_length,
            overlong=data.overlong,
            must_use_columns=split == "train" and file_count == 1,
            images=ImageSettings.of(config),
            max_new_tokens=rollouts.max_new_tokens if rollouts else 0,
            multi_turn=bool(rollouts and rollouts.multi_turn),
            rewards_needing_an_answer=tuple(technique.rewards_needing_an_answer),
        )

    @classmethod
    def for_evaluation(cls, config: Config, split: str, file_count: int, *, prompts: bool) -> "ReadSettings":
        """Return the settings that read an evaluation's data as prompts, or else as full examples for perplexity."""
        evaluation = ResolvedEvaluation(config.recipes)
        settings = replace(cls.of(config, "train" if evaluation.is_standalone else split, file_count), multi_turn=False)
        if not prompts:
            kind: DataKind = "text" if settings.kind == "text" else "chat"
            return replace(settings, kind=kind, max_new_tokens=0, rewards_needing_an_answer=())
        return replace(
            settings,
            kind="prompts",
            max_new_tokens=evaluation.max_new_tokens,
            rewards_needing_an_answer=tuple(evaluation.metrics_needing_a_reference),
            for_metrics=True,
        )
