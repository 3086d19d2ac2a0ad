"""Reports on a step's episodes: metrics, warnings, and samples to read."""

import json
import logging
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from launcher.support.files import write_atomically
from launcher.support.logs import redact_values
from launcher.training.generation.episodes import Episode, Group, RewardFailure

logger = logging.getLogger(__name__)
_MAX_MESSAGE_CHARACTERS = 400


def _mean(values: Iterable[float]) -> float:
    return statistics.fmean(list(values) or [math.nan])


def group_rewards(group: Group) -> list[float]:
    return [episode.reward for episode in group if episode.reward is not None]


def rollout_metrics(groups: Sequence[Group], reward_names: Iterable[str], *, multi_turn: bool) -> dict[str, float]:
    episodes = [episode for group in groups for episode in group]
    by_group = [group_rewards(group) for group in groups]
    metrics = {"reward": _mean(reward for rewards in by_group for reward in rewards)}
    for name in reward_names:
        scores = (episode.scores.get(name) for episode in episodes)
        metrics[f"rewards/{name}"] = _mean(score for score in scores if isinstance(score, float))
    if len(episodes) > len(groups):
        metrics["reward_std"] = _mean(statistics.stdev(rewards) for rewards in by_group if len(rewards) > 1)
        metrics["flat_groups"] = _mean(len(set(rewards)) < 2 for rewards in by_group)
    all_scores = (score for episode in episodes for score in episode.scores.values())
    metrics["reward_failures"] = sum(isinstance(score, RewardFailure) for score in all_scores)
    metrics["left_out"] = sum(episode.reward is None for episode in episodes)
    metrics["completion_tokens"] = _mean(sum(episode.sampled) for episode in episodes)
    metrics["truncated"] = _mean(episode.truncated for episode in episodes)
    if multi_turn:
        for name, role in (("turns", "assistant"), ("tool_calls", "tool")):
            metrics[name] = _mean(sum(turn["role"] == role for turn in episode.turns) for episode in episodes)
        metrics["tool_errors"] = _mean(episode.tool_errors for episode in episodes)
    return metrics


def warn_of_failures(groups: Sequence[Group], when: str) -> list[str]:
    """Log and return one line for each reward that failed, and one for episodes that could not be completed."""
    failures = defaultdict(list)
    for episode in (episode for group in groups for episode in group):
        if episode.error:
            failures["the rollout failed"].append((episode.origin, episode.error))
        for name, score in episode.scores.items():
            if isinstance(score, RewardFailure):
                failures[f"the reward {name} failed"].append((episode.origin, score.message))
    lines = []
    for what, cases in failures.items():
        origin, message = cases[0]
        lines.append(f"{what} for {len(cases)} completion(s), first at {origin}: {message[:_MAX_MESSAGE_CHARACTERS]}")
        logger.warning("%s: %s. What failed is left out, and not scored 0.", when, lines[-1].rstrip("."))
    return lines


def advice_on_flat_rewards(metrics: dict[str, float]) -> str:
    if metrics["truncated"] > 0.5:
        return "Most completions were truncated: raise recipes.technique.max_new_tokens or recipes.data.max_length."
    if metrics.get("rewards/gsm8k") == 0:
        return "gsm8k needs `#### NUMBER`: ask for it in recipes.data.system_prompt, or use the reward last_number."
    return "The task may be too hard or too easy, or recipes.technique.temperature too low."


def _sample_row(episode: Episode) -> dict[str, Any]:
    scores = episode.scores.items()
    return {
        "origin": episode.origin,
        "prompt": episode.prompt.readable_turns,
        **({"images": paths} if (paths := episode.prompt.image_paths) else {}),
        "completion": episode.turns,
        "truncated": episode.truncated,
        "ground_truth": episode.prompt.ground_truth,
        "reward": episode.reward,
        "rewards": {name: score.message if isinstance(score, RewardFailure) else score for name, score in scores},
    }


def save_samples(groups: Sequence[Group], path: Path) -> None:
    rows = (redact_values(_sample_row(episode)) for group in groups for episode in group)
    text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    write_atomically(path, text.encode(errors="backslashreplace"))
