"""Generation by the user's own vLLM server, at `vllm_url`, through TRL's client."""

import logging
import math
import queue
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

from launcher.recipe.schema.techniques.rollouts import RolloutConfig
from launcher.recipe.secrets import reveal
from launcher.support.errors import Failure, Refusal
from launcher.training.generation.generator import Completion, GenerationRequest, SamplingParams
from launcher.training.generation.vllm.remote_generation import CompletionSource, RemoteGeneration
from launcher.training.generation.vllm.weights import MergedWeights
from launcher.training.model_runner import ModelRunner

logger = logging.getLogger(__name__)
_SERVER_START_SECONDS = 600.0
# Of one rank, well below the usual limit of 1,024 open files. Each request takes one, to have its own seed and length.
_MAX_CONNECTIONS = 256


class ServerGenerator:
    """A client of a vLLM server. Every rank requests its own completions, and rank 0 sends the merged weights."""

    overlaps_training = True

    def __init__(self, runner: ModelRunner, settings: RolloutConfig, stop_ids: list[int]) -> None:
        from requests.adapters import HTTPAdapter
        from trl.generation.vllm_client import VLLMClient

        context = runner.context
        self._mesh = context.mesh
        self._weights = MergedWeights(runner)
        self._stop_ids = stop_ids
        self._generation = RemoteGeneration(context, context.config.recipes.trainer.timeout_minutes * 60)
        try:
            self._client = VLLMClient(base_url=reveal(settings.vllm_url), connection_timeout=_SERVER_START_SECONDS)
        except OSError as error:
            raise Refusal(f"recipes.technique.vllm_url: {error}") from error
        session, url = self._client.session, self._client.base_url
        session.mount(url, HTTPAdapter(max_retries=session.get_adapter(url).max_retries, pool_maxsize=_MAX_CONNECTIONS))
        mode = self._client.get_server_info()["model_config"]["logprobs_mode"]
        self._has_log_probs = mode == "processed_logprobs" or (mode == "raw_logprobs" and settings.temperature == 1)
        if not self._has_log_probs:
            logger.warning(
                "The vLLM server reports %s, so the loss cannot be corrected for its probabilities. Restart it with "
                "--logprobs-mode processed_logprobs.",
                mode,
            )
        if self._mesh.rank == 0:
            self._client.init_communicator(device=self._mesh.device)
        self._shapes = [
            (name, str(tensor.dtype).removeprefix("torch."), list(tensor.shape))
            for name, tensor in self._weights.named_parameters()
        ]

    def _send_weights(self) -> None:
        tensors = self._weights.named_parameters()
        if self._mesh.rank == 0:
            self._client.update_named_params(self._shapes, tensors)
            self._client.reset_prefix_cache()
        deque(tensors, maxlen=0)  # The other ranks must iterate too, to send their shards.
        self._mesh.barrier()

    @contextmanager
    def generating(self) -> Iterator[None]:
        self._send_weights()
        with self._generation.generating():
            yield

    def _complete(self, index: int, request: GenerationRequest, sampling: SamplingParams) -> Completion:
        try:
            answer = self._client.generate(
                [list(request.ids)],
                **asdict(sampling),
                max_tokens=request.max_tokens,
                logprobs=0 if sampling.temperature else None,  # Of the sampled token only.
                generation_kwargs={"stop_token_ids": self._stop_ids, "seed": request.seed},
            )
        except Exception as error:  # TRL raises a plain Exception.
            raise Failure(f"The vLLM server at recipes.technique.vllm_url could not generate: {error}") from error
        (ids,) = answer["completion_ids"]
        values = [value for value, *_ in answer["logprobs"][0]] if sampling.temperature else []
        # The importance correction leaves a token with NaN alone.
        log_probs = [value if self._has_log_probs and value is not None else math.nan for value in values]
        return Completion(index, list(ids), log_probs)

    def _complete_waiting(
        self, waiting: queue.SimpleQueue[tuple[int, GenerationRequest]], sampling: SamplingParams
    ) -> CompletionSource:
        while True:
            try:
                index, request = waiting.get_nowait()
            except queue.Empty:
                return
            yield self._complete(index, request, sampling)

    def stream(self, requests: Sequence[GenerationRequest], sampling: SamplingParams) -> Iterator[Completion]:
        waiting: queue.SimpleQueue[tuple[int, GenerationRequest]] = queue.SimpleQueue()
        for numbered in enumerate(requests):
            waiting.put(numbered)
        sources = [self._complete_waiting(waiting, sampling) for _ in range(min(len(requests), _MAX_CONNECTIONS))]
        return self._generation.gather(sources, len(requests))

    def close(self) -> None:
        self._generation.close()
        if self._mesh.rank == 0:
            self._client.close_communicator()
