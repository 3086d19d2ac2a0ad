"""Batched sampling with a KV cache. Each sequence has its own random stream, so its batch does not change it."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import pad

from launcher.support.errors import Refusal
from launcher.training.rollouts.episodes import Request

_PROMPT_TOKENS_A_PASS = 8192


@dataclass(frozen=True)
class Sampling:
    temperature: float  # 0 takes the likeliest token.
    top_p: float = 1.0
    top_k: int = 0

    def next_tokens(self, logits: torch.Tensor, generators: Sequence[torch.Generator]) -> torch.Tensor:
        if not self.temperature:
            return logits.argmax(dim=-1)
        logits = logits.float() / self.temperature
        if 0 < self.top_k < logits.shape[-1]:
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[:, -1:], -torch.inf)
        if self.top_p < 1:
            ordered = logits.sort(descending=True).values
            kept = (ordered.softmax(dim=-1).cumsum(dim=-1)[:, :-1] < self.top_p).sum(dim=-1, keepdim=True)
            logits = logits.masked_fill(logits < ordered.gather(1, kept), -torch.inf)
        # Gumbel noise, because rounding in the logits almost never changes its winner. It would shift a running sum.
        noise = torch.empty_like(logits)
        for row, generator in zip(noise, generators, strict=True):
            row.uniform_(generator=generator)
        return (logits - noise.log_().neg_().log_()).argmax(dim=-1)


class Decoder:
    """`before_pass` is called before each pass through the model."""

    def __init__(
        self,
        network: Any,
        device: torch.device,
        stop_ids: Collection[int],
        before_pass: Callable[[], None],
        whole: bool,
    ) -> None:
        self._network, self._device, self._stop_ids, self._before_pass = network, device, stop_ids, before_pass
        self._prompts_whole = whole  # A recurrent layer takes its prompt in one piece.
        self._takes = inspect.signature(network.forward).parameters
        self._cache_name = "cache" if "cache" in self._takes else "past_key_values"  # Remote code has the older one.

    def _pass(self, ids: torch.Tensor, mask: torch.Tensor, cache: Any) -> tuple[torch.Tensor, Any]:
        positions = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        optional = {"position_ids": positions, "logits_to_keep": 1}
        optional = {name: value for name, value in optional.items() if name in self._takes}
        output = self._network(
            input_ids=ids, attention_mask=mask, use_cache=True, **optional, **{self._cache_name: cache}
        )
        cache = getattr(output, self._cache_name, None)
        if not hasattr(cache, "reorder_cache"):
            raise Refusal(
                f"{self._network.config.model_type} has no KV cache that we can use. Set recipes.technique.vllm."
            )
        return output.logits[:, -1], cache

    def idle_pass(self) -> None:
        """For a rank with nothing to sample, whose shards the others need."""
        one = torch.ones((1, 1), dtype=torch.long, device=self._device)
        self._pass(one, one, None)

    def _read(self, prompts: list[tuple[int, ...]]) -> tuple[torch.Tensor, torch.Tensor, Any]:
        width = max(map(len, prompts))
        ids = torch.tensor([(0,) * (width - len(prompt)) + prompt for prompt in prompts], device=self._device)
        lengths = torch.tensor([len(prompt) for prompt in prompts], device=self._device)
        mask = (torch.arange(width, device=self._device) >= width - lengths[:, None]).long()
        piece, cache = width if self._prompts_whole else max(1, _PROMPT_TOKENS_A_PASS // len(prompts)), None
        for start in range(0, width, piece):
            self._before_pass()
            logits, cache = self._pass(ids[:, start : start + piece], mask[:, : start + piece], cache)
        return logits, mask, cache

    def complete(self, requests: Sequence[Request], sampling: Sampling) -> list[list[int]]:
        """Each ends with its stop token, unless it ran into `max_tokens`. A shared prompt is read once."""
        prompts = {ids: row for row, ids in enumerate(dict.fromkeys(request.ids for request in requests))}
        logits, mask, cache = self._read(list(prompts))
        rows = torch.tensor([prompts[request.ids] for request in requests], device=self._device)
        logits = logits[rows]
        generators = [torch.Generator(self._device).manual_seed(request.seed) for request in requests]
        completions: list[list[int]] = [[] for _ in requests]
        running, regroup = list(range(len(requests))), True
        while True:
            tokens, going = sampling.next_tokens(logits, [generators[number] for number in running]), []
            for place, (number, token) in enumerate(zip(running, tokens.tolist(), strict=True)):
                completions[number].append(token)
                if token not in self._stop_ids and len(completions[number]) < requests[number].max_tokens:
                    going.append(place)
            if not going:
                return completions
            if regroup or len(going) < len(running):  # A finished sequence leaves the batch.
                cache.reorder_cache(rows[going])
                mask, tokens, running = mask[rows[going]], tokens[going], [running[place] for place in going]
                rows, regroup = torch.arange(len(going), device=self._device), False
            mask = pad(mask, (0, 1), value=1)
            self._before_pass()
            logits, cache = self._pass(tokens[:, None], mask, cache)
