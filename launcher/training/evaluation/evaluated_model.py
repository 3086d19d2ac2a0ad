"""A model under evaluation: generation and log-likelihoods over all ranks, with a cache of finished batches."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from typing import Any, cast

import torch

from launcher.data.cache import stable_hash
from launcher.data.examples import Example, ImageSpan
from launcher.data.tokenization.chat_template import load_template
from launcher.data.tokenization.tokenizer import TokenizerFiles
from launcher.planning.estimation.generation import evaluation_batch_size
from launcher.planning.execution_plan import ExecutionPlan
from launcher.recipe.schema import Config
from launcher.runs.progress import Progress
from launcher.support.store import Store
from launcher.training.batching.micro_batch import MicroBatch
from launcher.training.context import JobContext
from launcher.training.evaluation.context import EvaluationContext
from launcher.training.generation.generator import Completion, GenerationRequest, SamplingParams
from launcher.training.generation.model_generator import ModelGenerator, plan_generation
from launcher.training.model.context_parallel import ShardedHeadOutput
from launcher.training.model.lm_head import ChunkedHeadOutput, HeadOutput, PlainHeadOutput
from launcher.training.model.nf4 import verify_gathered_weights
from launcher.training.model.source import ModelSource
from launcher.training.model_runner import ModelRunner
from launcher.training.objectives.base import ListDataset
from launcher.training.objectives.log_probs import LogProbCollector, PerLabel, split_by_example

_CACHE_FOLDER = "evaluation"  # Beside the checkpoints. It holds finished work, for a job that is started again.
_EXAMPLES_PER_FILE = 1024


def delete_cached_work(store: Store) -> None:
    """Delete the files that `EvaluatedModel` cached, and leave any others in their folder."""
    with suppress(OSError):  # The results are written, so what stays does no harm.
        names = [name for name in store.files(_CACHE_FOLDER) if re.fullmatch(r"[0-9a-f]{32}\.json", name)]
        store.delete_files(_CACHE_FOLDER, names)


def _greedy_tokens(output: HeadOutput) -> torch.Tensor:
    """Return the most likely token in each label's place."""
    if isinstance(output, ShardedHeadOutput):
        return output.gather(_greedy_tokens(output.own))
    if isinstance(output, ChunkedHeadOutput):
        return torch.cat([output.logits(chunk).argmax(dim=-1) for chunk in output.hidden.split(output.chunk_tokens)])
    return cast(PlainHeadOutput, output).logits.argmax(dim=-1)


@dataclass(kw_only=True)
class _LikelihoodCollector(LogProbCollector):
    """Also reports, before each micro-batch, how many examples this rank has scored."""

    on_progress: Callable[[int], None]
    check_greedy: bool
    matches: PerLabel = field(default_factory=dict)  # With `check_greedy`: whether greedy decoding gives each label.

    def loss(self, output: HeadOutput, batch: MicroBatch) -> torch.Tensor:
        self.on_progress(len(self.log_probs))
        if self.check_greedy:
            self.matches |= split_by_example(_greedy_tokens(output) == batch.labels, batch)
        return super().loss(output, batch)


@dataclass(frozen=True)
class ModelSpec:
    """A model to evaluate, and how to run it."""

    config: Config  # Its model section names the weights and the adapter.
    source: ModelSource
    plan: ExecutionPlan


class EvaluatedModel:
    """Runs the model or its base. All ranks call each method with the same inputs, and get all results."""

    def __init__(self, role: str, spec: ModelSpec, context: EvaluationContext, store: Store) -> None:
        self.role = role
        self.config = spec.config
        self._context = context
        self._store = store
        own_context = JobContext(self.config, context.mesh, context.phase, context.stop_requested)
        self._runner = ModelRunner(own_context, spec.plan, spec.source, frozen=not self.config.recipes.model.adapter)
        verify_gathered_weights(self._runner.model.network, context.mesh)
        self._runner.model.disable(context.disabled_optimizations)
        self._identity = [role, spec.source.name, spec.plan.dtype]
        self.template = load_template(TokenizerFiles.of(self.config))
        self.stop_ids = spec.source.stop_token_ids(self.template.stop_token_ids)

    def _cache_file(self, *inputs: object) -> str:
        return f"{_CACHE_FOLDER}/{stable_hash(self._identity, *inputs)}.json"

    def _read_cached(self, name: str) -> Any:
        with suppress(FileNotFoundError, ValueError):
            return json.loads(self._store.read(name))
        return None

    def stream(self, requests: Sequence[GenerationRequest], sampling: SamplingParams) -> list[Completion]:
        return [Completion(index, ids, []) for index, ids in enumerate(self.generate(requests, sampling))]

    def generate(self, requests: Sequence[GenerationRequest], sampling: SamplingParams) -> list[list[int]]:
        """Return each request's completion. The batches, and so the rounding, are the same on any number of ranks."""
        if not requests:
            return []
        mesh = self._context.mesh
        longest = max(len(each.ids) + each.max_tokens for each in requests)
        batch_size = self.config.recipes.evaluation.batch_size
        if batch_size == "auto":
            _, fitting = plan_generation(self._runner, longest)
            batch_size = evaluation_batch_size(fitting)

        def on_token(finished: int, length: int) -> None:
            progress.update(len(completions) + finished, f"token {length:,} of this batch")

        generator = ModelGenerator(self._runner, self.stop_ids, longest, batch_size, on_token=on_token)
        # The longest first, with a picture's questions together so that they share it.
        longest_by_images: dict[tuple[ImageSpan, ...], int] = defaultdict(int)
        for each in requests:
            longest_by_images[each.images] = max(longest_by_images[each.images], len(each.ids))
        keys = [(-longest_by_images[each.images], each.images, -len(each.ids)) for each in requests]
        order = sorted(range(len(requests)), key=keys.__getitem__)
        batches = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
        own_batches = (batches[index] for index in mesh.own_indices(len(batches)))
        completions: dict[int, list[int]] = {}
        progress = self._context.start_progress(len(requests))
        while len(completions) < len(requests):
            self._context.raise_if_stop_requested()
            indices = next(own_batches, [])
            batch = [requests[index] for index in indices]
            inputs = [(each.ids, each.max_tokens, each.seed, *each.images) for each in batch]
            name = self._cache_file(astuple(sampling), inputs)
            done = self._read_cached(name) if batch else []
            with generator.generating():
                if done is None:
                    done = generator.generate(batch, sampling)
                    self._store.write(name, json.dumps(done).encode())
            completions |= mesh.all_gather_dict(dict(zip(indices, done, strict=True)))
            progress.update(len(completions))
        return [completions[index] for index in range(len(requests))]

    def _compute_log_likelihoods(
        self, examples: list[Example], check_greedy: bool, progress: Progress, done_before: int
    ) -> list[tuple[float, bool]]:
        def on_progress(own_count: int) -> None:  # The other ranks have about as many.
            progress.update(done_before + min(own_count * self._context.mesh.dims.dp_size, len(examples) - 1))

        collector = _LikelihoodCollector(on_progress=on_progress, check_greedy=check_greedy)
        self._runner.forward(ListDataset(examples), range(len(examples)), collector)
        own = {}
        for index, log_probs in collector.log_probs.items():
            is_greedy = check_greedy and bool(collector.matches[index].all())
            own[index] = float(log_probs.sum(dtype="f8")), is_greedy
        return list(self._context.mesh.all_gather_dict(own).values())

    def log_likelihoods(self, examples: Sequence[Example], *, check_greedy: bool = False) -> list[tuple[float, bool]]:
        """Return the log-likelihood of each example's labels and, if asked, whether greedy decoding gives them."""
        mesh = self._context.mesh
        results = []
        progress = self._context.start_progress(len(examples))
        for start in range(0, len(examples), _EXAMPLES_PER_FILE):
            self._context.raise_if_stop_requested()
            chunk = list(examples[start : start + _EXAMPLES_PER_FILE])
            sequences = [each for example in chunk for each in example.sequences]
            inputs = [(each.ids.tolist(), int(each.loss_mask.sum()), *each.images) for each in sequences]
            name = self._cache_file(check_greedy, inputs)
            done = mesh.broadcast_object(self._read_cached(name) if mesh.rank == 0 else None)
            if done is None:
                done = self._compute_log_likelihoods(chunk, check_greedy, progress, start)
                if mesh.rank == 0:
                    self._store.write(name, json.dumps(done).encode())
            results += [(total, is_greedy) for total, is_greedy in done]
            progress.update(len(results))
        return results

    def close(self) -> None:
        del self._runner
