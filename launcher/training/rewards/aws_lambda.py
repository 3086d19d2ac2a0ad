"""A Lambda function as a reward, with the event and the reply of SageMaker's reinforcement fine-tuning."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from launcher.support.aws import aws_client
from launcher.support.logs import redact
from launcher.training.generation.episodes import Episode, Group, RewardFailure, Score
from launcher.training.rewards.base import TrainerState

_CONCURRENCY = 8
_MAX_ATTEMPTS = 4


def _sample(episode: Episode) -> dict[str, Any]:
    prompt = episode.prompt
    messages = [*prompt.readable_turns, *episode.turns]
    return {"reference_answer": prompt.ground_truth, **prompt.columns, "id": str(episode.number), "messages": messages}


def _scores_by_id(reply: Any) -> dict[str, Any]:
    """Parse the function's reply, which is a list or an HTTP-style envelope around one."""
    if isinstance(reply, dict):
        if reply.get("statusCode", 200) != 200 or "body" not in reply:
            raise ValueError(f"it answered {redact(json.dumps(reply))[:200]}")
        reply = json.loads(reply["body"]) if isinstance(reply["body"], str) else reply["body"]
    if not isinstance(reply, list):
        raise ValueError(f"it must answer with a list, not {redact(json.dumps(reply))[:200]}")
    return {str(item.get("id")): item.get("aggregate_reward_score") for item in reply if isinstance(item, dict)}


class LambdaReward:
    """Invokes the function once for each group."""

    def __init__(self, arn: str, region: str, timeout_seconds: float) -> None:
        self._arn = arn
        self._client = aws_client(
            "lambda",
            region=region,
            connect_timeout=timeout_seconds,
            read_timeout=timeout_seconds,
            retries={"mode": "standard", "total_max_attempts": _MAX_ATTEMPTS},
            max_pool_connections=_CONCURRENCY,
        )

    def _score_group(self, group: Group) -> list[Score]:
        try:
            response = self._client.invoke(FunctionName=self._arn, Payload=json.dumps(list(map(_sample, group))))
            by_id = _scores_by_id(json.loads(response["Payload"].read()))
        except (BotoCoreError, ClientError, ValueError) as error:
            return [RewardFailure(redact(str(error)))] * len(group)
        values = (by_id.get(str(episode.number)) for episode in group)
        missing = RewardFailure("its reply has no number as this id's aggregate_reward_score")
        return [float(value) if isinstance(value, int | float) else missing for value in values]

    def score(self, groups: Sequence[Group], state: TrainerState) -> list[Score]:
        with ThreadPoolExecutor(_CONCURRENCY) as pool:
            return [score for scores in pool.map(self._score_group, groups) for score in scores]
