"""The decoding loop: sample a token for each sequence, hand out those that have ended, and start the next ones."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from launcher.training.generation.continuous_batch import ContinuousBatch
from launcher.training.generation.generator import Completion, GenerationRequest, SamplingParams
from launcher.training.generation.padded_batch import LeftPaddedBatch
from launcher.training.generation.prompt_images import PromptImages
from launcher.training.generation.sampling import RandomStream, sample
from launcher.training.model.recurrent.layers import RecurrentLayers
from launcher.training.model.vision.encoder import ImageEncoder


class Batch(Protocol):
    """The sequences that are being decoded, one in each row, and their cache. It is built with all the prompts."""

    def refill(self) -> list[torch.Tensor]:
        """Append rows for the next prompts, if there is room. Return the logits that follow them, in pieces."""

    def keep(self, rows: list[int]) -> None:
        """Drop all rows but these."""

    def step(self, tokens: Sequence[int]) -> torch.Tensor:
        """Append one token to each row, and return the next logits."""


def _grouped_by_prompt(prompts: Sequence[tuple[int, ...]]) -> list[int]:
    groups = defaultdict(list)
    for index, prompt in enumerate(prompts):
        groups[prompt].append(index)
    return [index for group in groups.values() for index in group]


@dataclass
class Decoder:
    """Generates with a model, up to `batch_size` sequences at a time."""

    network: Any
    device: torch.device
    stop_ids: Collection[int]
    batch_size: int
    before_forward: Callable[[], None] = lambda: None
    own_cache: bool = False  # In place of transformers'. The model must have our packed attention.
    recurrent_layers: RecurrentLayers | None = None
    cuda_graphs: bool = False  # Only with our own cache.
    chunked_prefill: bool = True  # With transformers' cache. A recurrent layer needs its prompt in one piece.
    on_token: Callable[[int, int], None] | None = (
        None  # Gets the number of finished sequences, and the oldest's length.
    )
    image_encoder: ImageEncoder | None = None  # For requests with pictures.

    def prompt_images(self) -> PromptImages | None:
        """Return a new, empty record of pictures, if the model takes any. A batch of text needs it too."""
        return PromptImages(self.image_encoder) if self.image_encoder else None

    def _new_batch(
        self,
        prompts: Sequence[tuple[int, ...]],
        images: PromptImages | None,
        max_new_tokens: int,
        before: Callable[[], None],
    ) -> Batch:
        if not self.own_cache:
            return LeftPaddedBatch(
                self.network,
                self.device,
                prompts,
                batch_size=self.batch_size,
                before_forward=before,
                chunked_prefill=self.chunked_prefill,
                images=images,
            )
        return ContinuousBatch(
            self.network,
            self.device,
            prompts,
            max_new_tokens=max_new_tokens,
            batch_size=self.batch_size,
            before_forward=before,
            recurrent_layers=self.recurrent_layers,
            cuda_graphs=self.cuda_graphs,
            images=images,
        )

    def idle_forward(self) -> None:
        """Run a forward pass on one token, on a rank that has nothing to sample but whose shards the others need."""
        self._new_batch([(1,)], self.prompt_images(), 1, lambda: None).refill()

    def generate(self, requests: Sequence[GenerationRequest], sampling: SamplingParams) -> list[list[int]]:
        """Return each request's completion, with its stop token if it reached one."""
        return [completion.ids for completion in sorted(self.stream(requests, sampling))]

    def _has_ended(self, request: GenerationRequest, ids: list[int]) -> bool:
        if ids[-1] in self.stop_ids or len(ids) >= request.max_tokens:
            return True
        return bool(request.should_stop and request.should_stop(ids))

    def stream(self, requests: Sequence[GenerationRequest], sampling: SamplingParams) -> Iterator[Completion]:
        """Yield each completion as soon as it ends. A repeated prompt is computed once."""
        if not requests:
            return
        images = self.prompt_images()
        assert images or not any(request.images for request in requests), "The model was loaded without its tower."
        prompts = [images.add(request) if images else request.ids for request in requests]
        waiting = deque(_grouped_by_prompt(prompts))
        max_new_tokens = max(request.max_tokens for request in requests)
        batch = self._new_batch([prompts[index] for index in waiting], images, max_new_tokens, self.before_forward)
        active: list[tuple[Completion, RandomStream]] = []  # One for each row of the batch.
        while waiting or active:
            pieces = [batch.step([completion.ids[-1] for completion, _ in active])] if active else []
            pieces += batch.refill()
            logits = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
            while len(active) < len(logits):
                index = waiting.popleft()
                active.append((Completion(index, [], []), RandomStream(requests[index].seed)))
            tokens, log_probs = sample(logits, sampling, [stream for _, stream in active])
            rows = []
            for row, (completion, _) in enumerate(active):
                completion.ids.append(tokens[row])
                if log_probs:
                    completion.log_probs.append(log_probs[row])
                if self._has_ended(requests[completion.request_index], completion.ids):
                    yield completion
                else:
                    rows.append(row)
            if len(rows) < len(active):
                batch.keep(rows)
                active = [active[row] for row in rows]
            if self.on_token and active:
                self.on_token(len(requests) - len(waiting) - len(active), len(active[0][0].ids))
