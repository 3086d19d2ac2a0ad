"""An LLM judge as a reward, and the client that limits, retries and caches its requests."""

import json
import random
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from urllib3 import BaseHTTPResponse, Retry
from urllib3.exceptions import InvalidHeader

from launcher.data.cache import entry_path, stable_hash
from launcher.recipe.schema.techniques.judge import Judge
from launcher.recipe.secrets import reveal
from launcher.training.generation.episodes import Group, RewardFailure, Score
from launcher.training.rewards.base import TrainerState
from launcher.training.rewards.judge_endpoints import BedrockEndpoint, OpenAiEndpoint, RequestFailed
from launcher.training.rewards.rubric import JudgePrompt, Rubric, UnreadableReply, parse_score

FIRST_WAIT_SECONDS = 1.0
_MAX_WAIT_SECONDS = 60.0
_RETRY_TEMPERATURE = 0.7  # At 0, an unreadable reply would only be repeated.


class _JudgeRetry(Retry):
    """urllib3's retry policy, with a jittered wait before the first retry too, and with a cap on Retry-After."""

    def get_backoff_time(self) -> float:
        doublings = min(len(self.history) - 1, 16)
        return min(_MAX_WAIT_SECONDS, FIRST_WAIT_SECONDS * 2**doublings * random.uniform(0.5, 1.5))

    def get_retry_after(self, response: BaseHTTPResponse) -> float | None:
        with suppress(InvalidHeader):
            return min(_MAX_WAIT_SECONDS, max(self.get_backoff_time(), super().get_retry_after(response) or 0))
        return None


class _ScoreCache:
    """A judge's scores in the cache folder, so that a restart pays for none twice. Each process appends to one file."""

    def __init__(self, settings: Judge) -> None:
        url = settings.url and reveal(settings.url)
        folder = entry_path("judge", stable_hash(url, settings.model, settings.max_score))
        self._file = folder / f"{uuid.uuid4().hex}.jsonl"
        self.scores: dict[str, float] = {}
        for path in sorted(folder.glob("*.jsonl")):
            with suppress(OSError, ValueError):  # The last line may have been cut off by a kill.
                for line in path.read_text().splitlines():
                    self.scores.update(json.loads(line))

    def add(self, key: str, score: float) -> None:
        self.scores[key] = score
        with suppress(OSError):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("a") as file:
                file.write(json.dumps({key: score}) + "\n")


class JudgeClient:
    """Sends each distinct prompt to a judge once. `parse` turns a reply into a number, or raises UnreadableReply."""

    def __init__(self, settings: Judge, concurrency: int, parse: Callable[[str], float]) -> None:
        self._retries = settings.retries
        self._concurrency = concurrency
        self._parse = parse
        self._endpoint = OpenAiEndpoint(settings, settings.url) if settings.url else BedrockEndpoint(settings)
        self._cache = _ScoreCache(settings)
        self._outages: list[RewardFailure] = []  # Of the latest prompts in a row that got no reply at all.

    def _score(self, prompt: JudgePrompt) -> Score:
        """Ask until a reply can be read. Failed requests and unreadable replies draw on the same retries."""
        if len(outages := self._outages) >= 2 * self._concurrency + 2:
            return outages[-1]  # A judge that is down would otherwise cost every prompt its retries.
        retry = _JudgeRetry(total=self._retries)
        temperature = 0.0
        while True:
            try:
                reply = self._endpoint.complete(prompt, temperature)
                self._outages = []
                return self._parse(reply)
            except UnreadableReply as error:
                if not retry.total:
                    return RewardFailure(str(error))
                retry = retry.increment()
                temperature = _RETRY_TEMPERATURE
            except RequestFailed as error:
                if not error.retryable:
                    return RewardFailure(str(error))
                if not retry.total:
                    self._outages.append(failure := RewardFailure(str(error)))
                    return failure
                retry = retry.increment()
                retry.sleep(error.response)

    def scores(self, prompts: Sequence[JudgePrompt]) -> list[Score]:
        self._outages = []
        keys = [stable_hash((prompt.system, prompt.user, *prompt.images)) for prompt in prompts]
        new = {key: prompt for key, prompt in zip(keys, prompts, strict=True) if key not in self._cache.scores}
        failures = {}
        with ThreadPoolExecutor(self._concurrency) as pool:
            for key, score in zip(new, pool.map(self._score, new.values()), strict=True):
                if isinstance(score, float):
                    self._cache.add(key, score)
                else:
                    failures[key] = score
        return [failures[key] if key in failures else self._cache.scores[key] for key in keys]


class JudgeReward:
    """Has a judge grade each completion by a rubric."""

    def __init__(self, settings: Judge, concurrency: int) -> None:
        self._rubric = Rubric(settings)
        self._client = JudgeClient(settings, concurrency, partial(parse_score, max_score=settings.max_score))

    def score(self, groups: Sequence[Group], state: TrainerState) -> list[Score]:
        return self._client.scores([self._rubric.grading_prompt(episode) for group in groups for episode in group])
