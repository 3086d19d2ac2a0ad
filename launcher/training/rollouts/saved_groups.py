"""The format in which a checkpoint stores groups that were sampled ahead of their step."""

from typing import Any

import numpy as np

from launcher.data.formats.prompts import Prompt
from launcher.support.logs import redact_values
from launcher.training.distributed.serialization import decode, encode
from launcher.training.generation.episodes import Episode, Group, RewardFailure

_PLAIN_FIELDS = ("number", "origin", "seed", "truncated", "tool_errors", "reward", "image_spans")
_ARRAY_FIELDS = {"ids": np.int32, "sampled": np.bool_, "sampler_log_probs": np.float32}


def _to_fields(episode: Episode) -> dict[str, Any]:
    """Return an episode as plain data. It has been scored, so its texts serve only reports and can be masked."""
    scores = episode.scores.items()
    texts = {
        "prompt": {"turns": episode.prompt.turns, "ground_truth": episode.prompt.ground_truth},
        "turns": episode.turns,
        "error": episode.error,
        "scores": {name: score.message if isinstance(score, RewardFailure) else score for name, score in scores},
    }
    arrays: dict[str, Any] = {name: np.array(getattr(episode, name), dtype) for name, dtype in _ARRAY_FIELDS.items()}
    return {name: getattr(episode, name) for name in _PLAIN_FIELDS} | arrays | redact_values(texts)


def _from_fields(fields: dict[str, Any]) -> Episode:
    fields |= {name: fields[name].tolist() for name in _ARRAY_FIELDS}
    fields["prompt"] = Prompt(**fields["prompt"], tools=[], columns={}, is_text=False)
    scores = fields["scores"].items()
    fields["scores"] = {name: RewardFailure(score) if isinstance(score, str) else score for name, score in scores}
    return Episode(**fields)


def encode_groups(groups: list[Group]) -> bytes:
    return encode([[_to_fields(episode) for episode in group] for group in groups])


def decode_groups(content: bytes) -> list[Group]:
    return [[_from_fields(fields) for fields in group] for group in decode(content)]
