"""Estimates how long a step takes, from its kernels and transfers at assumed shares of the hardware's peak."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from launcher.planning.estimation.decoding import DecodingModel, DecodingRates
from launcher.planning.estimation.generation import GenerationEstimate
from launcher.planning.estimation.kernels import (
    ForwardCost,
    GpuRates,
    PassCounts,
    forward_cost,
    mlp_cost,
    training_flops,
)
from launcher.planning.estimation.vllm_memory import VllmEngine, keeps_base_weights, offloaded_bytes, vllm_engine
from launcher.planning.estimation.workload import JobProfile
from launcher.planning.execution_plan import ExecutionPlan
from launcher.planning.hardware import gpu_specs
from launcher.planning.job_constants import ALL_REDUCE_BUCKET_ELEMENTS, MLP_TILE_TOKENS
from launcher.planning.machines import Machines
from launcher.planning.model.shape import Mlp
from launcher.planning.model.weights import FLOAT32, weights_of
from launcher.recipe.schema.model import LM_HEAD

_GB = 1e9
_PCIE_GB_S = 16
_EFA_GB_S = 12.5  # Per interface.
_ETHERNET_GB_S = 1.25
_HOST_GB_S = 40
_HOST_BYTES_PER_UPDATE = 32  # AdamW reads a weight, its gradient and two moments, and writes them back.
_OVERHEAD_TOKENS = 256  # The fixed costs of a micro-batch take as long as this many tokens.
_CPU_TFLOPS_PER_THREAD = 0.1
_FLOAT32_SLOWDOWN = 8  # Against bfloat16 on tensor cores.
_TFLOPS_IF_UNKNOWN = 200  # Only to rank execution plans. No time is reported from it.
_SLEEP_SECONDS = 2  # To unmap vLLM's memory and map it again, besides any copy.
# These three are assumed, and no published figure checks them.
_HTTP_GB_S = 1.5  # One Python process on each serving node receives the weights for the job's own vLLM servers.
_VLLM_ADAPTER_SLOWDOWN = 1.25  # vLLM runs LoRA in kernels of its own.
_UNFUSED_KERNELS = 4  # A layer of our generator has this many times as many kernels as one of vLLM's.
_EXPOSED_SHARE = 0.25  # Of the shorter of compute and communication. The rest of it overlaps with the longer.
_DOWN_PROJECTION_SHARE = 1 / 3  # Of a gated MLP's FLOPs.
_FORWARD_SHARE = 0.25  # Of the time of a micro-batch whose layers are all recomputed.


@dataclass(frozen=True)
class Scenario:
    """One set of assumptions about speed."""

    kernel_share: float  # Of the speed that kernels.py gives, in training on a GPU.
    flops_share: float  # Of the dense peak, in generation and on a CPU.
    link_share: float  # Of a link's or a memory's bandwidth.
    start_seconds: float
    download_gb_s: float
    answer_share: float  # Of `max_new_tokens`, that completions reach.
    layer_seconds: float  # Python's time for one layer and one generated token.
    graph_layer_seconds: float  # The latency of vLLM's kernels for that, in a CUDA graph, with its scheduling.


FAST = Scenario(
    kernel_share=0.9,
    flops_share=0.45,
    link_share=0.8,
    start_seconds=10,
    download_gb_s=2.0,
    answer_share=0.25,
    layer_seconds=0.0005,
    graph_layer_seconds=0.00005,
)
TYPICAL = Scenario(
    kernel_share=0.7,
    flops_share=0.35,
    link_share=0.6,
    start_seconds=60,
    download_gb_s=0.5,
    answer_share=0.5,
    layer_seconds=0.001,
    graph_layer_seconds=0.0001,
)
SLOW = Scenario(
    kernel_share=0.4,
    flops_share=0.2,
    link_share=0.35,
    start_seconds=300,
    download_gb_s=0.1,
    answer_share=1,
    layer_seconds=0.002,
    graph_layer_seconds=0.0002,
)


def peak_tflops(machines: Machines, plan: ExecutionPlan) -> float | None:
    """Return the peak speed of one process, if it is known."""
    node = machines.node
    if not machines.on_gpu:
        return node.vcpus and node.vcpus * _CPU_TFLOPS_PER_THREAD / machines.devices
    peak = node.bf16_tflops or gpu_specs(node.gpu).bf16_tflops
    return peak / _FLOAT32_SLOWDOWN if peak and plan.dtype == "float32" else peak


def _decoding_rates(machines: Machines, plan: ExecutionPlan, scenario: Scenario, fixed_seconds: float) -> DecodingRates:
    gpu = gpu_specs(machines.node.gpu)
    memory_gb_s = gpu.memory_gb_s if machines.on_gpu else _HOST_GB_S / machines.devices
    return DecodingRates(
        flops=(peak_tflops(machines, plan) or _TFLOPS_IF_UNKNOWN) * 1e12 * scenario.flops_share,
        memory_bytes=memory_gb_s * _GB * scenario.link_share,
        link_bytes=(gpu.nvlink_gb_s or _PCIE_GB_S) * _GB * scenario.link_share,
        fixed_seconds=fixed_seconds,
    )


def vllm_seconds(engine: VllmEngine, machines: Machines, plan: ExecutionPlan, scenario: Scenario) -> float:
    """Return the time that the busiest engine generates for in a step. One completion is assumed to reach the limit."""
    job = engine.job
    work = job.workload
    assert work.rollouts
    rates = _decoding_rates(machines, plan, scenario, len(job.shape.blocks) * scenario.graph_layer_seconds)
    model = DecodingModel(job, rates, engine.weights, plan.compute_bytes, engine.tensor_parallel)
    prompt = work.mean_length - work.new_tokens
    mean = work.new_tokens * scenario.answer_share
    # Prefix caching reads a group's prompt once. It is not counted on for a recurrent state.
    prompts = engine.sequences / (1 if job.shape.recurrent_kinds else work.rollouts.group_size)
    seconds = model.prefill_seconds(prompts * prompt, prompt) + model.decode_seconds(
        sequences=engine.sequences,
        running=engine.running(prompt, mean),
        prompt=prompt,
        mean=mean,
        longest=work.new_tokens,
    )
    return seconds * (_VLLM_ADAPTER_SLOWDOWN if engine.adapters else 1)


class LongContextTime(NamedTuple):
    """The parts of a step's time that go to long examples. The names are keys of plan.json."""

    attention: float
    all_to_all: float
    tiling: float  # What it adds to the MLPs' own time.
    activation_offload: float  # The copies that compute does not hide.


class SpeedModel:
    """The time that a job takes under an execution plan, in one scenario."""

    def __init__(self, job: JobProfile, machines: Machines, plan: ExecutionPlan, scenario: Scenario) -> None:
        self._job = job
        self._machines = machines
        self._plan = plan
        self._scenario = scenario
        work = job.workload
        answer = work.new_tokens * scenario.answer_share
        self._work = replace(work, mean_length=work.mean_length - work.new_tokens + answer, new_tokens=answer)
        self._weights = weights_of(job.shape, job.tuning, plan.compute_bytes).total
        self._peak_flops = (peak_tflops(machines, plan) or _TFLOPS_IF_UNKNOWN) * 1e12
        self._flops_per_second = self._peak_flops * scenario.flops_share
        self._forward = self._forward_cost(work.length_quantiles or [self._work.mean_length])
        self._groups = plan.data_parallel(machines.ranks)
        layers = len(job.shape.blocks)
        forwards = 1 + plan.checkpointed(layers) / layers + work.reference_forwards
        self._passes = PassCounts(forwards, matmul_backwards=2 if job.tuning.full else 1)
        memory_gb_s = gpu_specs(machines.node.gpu).memory_gb_s
        self._gpu = GpuRates(self._peak_flops, memory_gb_s * _GB / plan.compute_bytes)

    def _forward_cost(self, lengths: Sequence[float]) -> ForwardCost:
        """Return the work of an average token, if examples of these lengths have equal shares of the tokens."""
        job = self._job
        sequences = job.workload.sequences_per_example
        degree = self._plan.context_parallel
        costs = [forward_cost(job.shape, job.tuning, length / sequences, job.fp8, degree) for length in lengths]
        return replace(costs[0], attention_flops=fmean(cost.attention_flops for cost in costs))

    def _transfer_seconds(self, size: float, gb_s: float) -> float:
        return size / (gb_s * _GB * self._scenario.link_share)

    def _link_gb_s(self, ranks: int) -> float:
        """Return the bandwidth among this many consecutive ranks."""
        node = self._machines.node
        within_node = gpu_specs(node.gpu).nvlink_gb_s or _PCIE_GB_S
        if ranks <= self._machines.devices:
            return within_node
        return min(within_node, node.efa_interfaces * _EFA_GB_S or _ETHERNET_GB_S)

    def compute_seconds(self, micro_batches: int, tokens: float) -> float:
        """Return the time of the busiest rank's forward and backward passes, without communication.

        Under context parallelism, `tokens` are those of its whole group.
        """
        labels = math.ceil(self._work.batch_size / self._groups) * self._work.mean_length * self._work.label_share
        length = fmean(self._work.length_quantiles or [self._work.mean_length])
        reference = self._reference_seconds(length, micro_batches, tokens, labels)
        return self._kernel_seconds(self._forward, micro_batches, tokens, labels) + reference

    def _reference_seconds(self, length: float, micro_batches: int, tokens: float, labels: float) -> float:
        """Return the time of a frozen model's forward passes, over sequences of this length."""
        reference = self._job.reference
        if reference is None:
            return 0
        own_tokens = tokens / self._plan.context_parallel + micro_batches * _OVERHEAD_TOKENS
        if not self._machines.on_gpu:
            return own_tokens * reference.flops_per_token(length, labels / tokens) / self._flops_per_second
        seconds = reference.gpu_seconds(self._gpu, length, labels / tokens, own_tokens, micro_batches)
        return seconds / self._scenario.kernel_share

    def _kernel_seconds(self, cost: ForwardCost, micro_batches: int, tokens: float, labels: float) -> float:
        head_passes = (3 if self._job.tuning.trains_in_full(LM_HEAD) else 2) + self._work.reference_forwards
        head_flops = 2 * self._job.shape.head_parameters * labels / tokens * head_passes
        tiling = self._tiling_seconds(micro_batches, tokens)
        tokens = tokens / self._plan.context_parallel + micro_batches * _OVERHEAD_TOKENS
        if not self._machines.on_gpu:
            return (training_flops(cost, self._passes) + head_flops) * tokens / self._flops_per_second + tiling
        gpu = self._gpu
        seconds = tokens * (gpu.seconds_per_token(cost, self._passes) + gpu.matmul_seconds(head_flops))
        seconds += micro_batches * gpu.seconds_per_micro_batch(cost, self._passes, self._weights.trainable)
        return seconds / self._scenario.kernel_share + tiling

    def _tiling_seconds(self, micro_batches: int, tokens: float) -> float:
        """Return the time to recompute each tile's MLP, and to read its weights and add to their gradients again."""
        if not self._plan.tiled_mlp:
            return 0
        job = self._job
        blocks = job.shape.blocks
        cost = mlp_cost(job.shape, job.tuning, job.fp8)
        tokens /= self._plan.context_parallel
        # A checkpointed block that ends with its MLP leaves that to the tiles, and repeats only the down projection.
        saved = sum(isinstance(block.sublayers[-1], Mlp) for block in blocks[: self._plan.checkpointed(len(blocks))])
        flops = tokens * cost.matmul_flops * (1 - (1 - _DOWN_PROJECTION_SHARE) * saved / len(blocks))
        if not self._machines.on_gpu:
            return flops / self._flops_per_second
        more_tiles = max(0, tokens / MLP_TILE_TOKENS - micro_batches)
        weights = more_tiles * self._gpu.seconds_per_micro_batch(cost, self._passes, self._weights.trainable)
        return (self._gpu.matmul_seconds(flops) + weights) / self._scenario.kernel_share

    def _all_to_all_seconds(self, tokens: float) -> float:
        """Return the time of context parallelism's exchanges. Nothing overlaps them. A node's GPUs share its EFA."""
        degree = self._plan.context_parallel
        devices = self._machines.devices
        sent = (
            tokens / degree * self._forward.exchanged_elements * self._plan.compute_bytes * (self._passes.forwards + 1)
        )
        on_node = math.gcd(degree, devices)  # The ranks of a group that are sure to share a node.
        within_node = self._transfer_seconds(sent * (on_node - 1) / degree, self._link_gb_s(1))
        network_gb_s = self._machines.node.efa_interfaces * _EFA_GB_S or _ETHERNET_GB_S
        return max(within_node, self._transfer_seconds(sent * (1 - on_node / degree), network_gb_s / devices))

    def _exposed_offload(self, tokens: float, compute: float) -> float:
        """Return the time by which the copies to the host outlast the forward pass, and those back the backward."""
        plan = self._plan
        if not (plan.activation_offload and self._machines.on_gpu):
            return 0
        shape = self._job.shape
        size = plan.checkpointed(len(shape.blocks)) * tokens / plan.context_parallel * shape.hidden_size
        one_way = self._transfer_seconds(size * plan.compute_bytes, _PCIE_GB_S)
        return sum(max(0, one_way - compute * share) for share in (_FORWARD_SHARE, 1 - _FORWARD_SHARE))

    def _busiest_group(self) -> tuple[int, float]:
        return self._work.busiest_rank(self._groups, self._plan.micro_batch_tokens if self._job.shape.packs else None)

    def example_seconds(self, length: float) -> float:
        """Return the time of a micro-batch that holds one example of this length, without FSDP's communication."""
        compute = self._kernel_seconds(self._forward_cost([length]), 1, length, length * self._work.label_share)
        compute += self._reference_seconds(length, 1, length, length * self._work.label_share)
        return compute + self._all_to_all_seconds(length) + self._exposed_offload(length, compute)

    def long_context_shares(self) -> LongContextTime:
        """Return each part as a share of the busiest rank's time in training."""
        micro_batches, tokens = self._busiest_group()
        attention = tokens / self._plan.context_parallel * self._gpu.attention_seconds(self._forward, self._passes)
        parts = LongContextTime(
            attention=attention / self._scenario.kernel_share,
            all_to_all=self._all_to_all_seconds(tokens),
            tiling=self._tiling_seconds(micro_batches, tokens),
            activation_offload=self._exposed_offload(tokens, self.compute_seconds(micro_batches, tokens)),
        )
        total = self._training_seconds(balanced=True)
        return LongContextTime._make(part / total for part in parts)

    def _exposed_all_reduce(self, seconds: float, last_backward: float) -> float:
        """Return the part of the replicas' all-reduce that the last backward pass does not hide."""
        if self._plan.cpu_offload or self._plan.context_parallel > 1 or not self._weights.trainable:
            return seconds
        last_bucket = self._job.shape.head_parameters if self._job.tuning.full else ALL_REDUCE_BUCKET_ELEMENTS
        return max(seconds - last_backward, seconds * min(1, last_bucket / self._weights.trainable))

    def _training_seconds(self, *, balanced: bool = False) -> float:
        """Return the time of one update. Unless it is `balanced`, all ranks wait for its longest example."""
        plan = self._plan
        machines = self._machines
        shards = plan.shard_size
        micro_batches, tokens = self._busiest_group()
        compute = self.compute_seconds(micro_batches, tokens)
        compute += self._all_to_all_seconds(tokens) + self._exposed_offload(tokens, compute)
        if images := self._job.images:
            flops = images.flops_per_step(checkpointed=plan.activation_checkpointing)
            compute += flops / self._groups / self._flops_per_second
        if not balanced:
            longest = sum(chance * self.example_seconds(length) for length, chance in self._work.longest_in_step())
            compute = max(compute, longest)

        gradients = self._weights.trainable * FLOAT32
        gathers = micro_batches * (2 + self._work.reference_forwards)
        exchanged = gathers * self._weights.gathered_bytes(plan.compute_bytes)
        frozen = 0.0
        if reference := self._job.reference:
            frozen = micro_batches * reference.token_share * reference.weights(plan).total.stored_bytes
        exchanged += frozen
        exchanged += gradients if plan.reduce_once else micro_batches * gradients
        fsdp = self._transfer_seconds(exchanged * (1 - 1 / shards), self._link_gb_s(shards))
        replicas = machines.ranks / shards
        all_reduced = 2 * gradients / shards * (replicas - 1) / replicas * min(shards, machines.devices)
        all_reduce = self._transfer_seconds(all_reduced, self._link_gb_s(machines.ranks))
        update = self._exposed_all_reduce(all_reduce, last_backward=compute / micro_batches / 2)
        if plan.cpu_offload:
            moved = (gathers * self._weights.stored_bytes + frozen + micro_batches * gradients) / shards
            updated = self._weights.trainable / shards * machines.devices * _HOST_BYTES_PER_UPDATE
            update += self._transfer_seconds(moved, _PCIE_GB_S) + self._transfer_seconds(updated, _HOST_GB_S)
        return max(compute, fsdp) + _EXPOSED_SHARE * min(compute, fsdp) + update

    def _built_in_rates(self, weights: float, *, by_blocks: bool) -> DecodingRates:
        """Return our generator's rates. Without CUDA graphs, Python launches each layer for each token."""
        plan = self._plan
        machines = self._machines
        scenario = self._scenario
        layers = len(self._job.shape.blocks)
        if machines.on_gpu and self._job.shape.packs and plan.share_prefixes and not by_blocks:
            return _decoding_rates(machines, plan, scenario, layers * scenario.graph_layer_seconds * _UNFUSED_KERNELS)
        link = self._link_gb_s(plan.shard_size)
        if plan.cpu_offload:
            link = min(link, _PCIE_GB_S * plan.shard_size)
        rates = _decoding_rates(machines, plan, scenario, self._transfer_seconds(weights, link) if by_blocks else 0)
        return replace(rates, min_seconds=layers * scenario.layer_seconds)

    def _generation_seconds(self, generation: GenerationEstimate) -> float:
        """Return the built-in generator's time for prefill and decoding."""
        shape = self._job.shape
        work = self._work
        weights = self._weights.gathered_bytes(self._plan.compute_bytes) + self._weights.unsharded_bytes
        rates = self._built_in_rates(weights, by_blocks=generation.by_blocks)
        model = DecodingModel(self._job, rates, weights, self._plan.compute_bytes)
        prompt = work.mean_length - work.new_tokens
        own = prompt - work.shared_tokens if shape.packs else prompt
        prefill = model.prefill_seconds(generation.sequences * own, prompt)
        if not work.trains:  # An evaluation's forward passes without gradients are those that score.
            prefill *= 1 + work.reference_forwards
        return prefill + model.decode_seconds(
            sequences=generation.sequences,
            running=generation.batch_size,
            prompt=prompt,
            mean=work.new_tokens,
            longest=self._job.workload.new_tokens,
        )

    def _weight_update_seconds(self) -> float:
        """Return the time to gather the new weights and send them to vLLM, and to put it to sleep and wake it."""
        plan = self._plan
        machines = self._machines
        sent = self._job.shape.loaded_parameters * plan.compute_bytes
        if keeps_base_weights(self._job, machines, plan):
            sent = self._weights.trainable * plan.compute_bytes
        seconds = self._transfer_seconds(sent * (1 - 1 / plan.shard_size), self._link_gb_s(plan.shard_size))
        if plan.cpu_offload:
            seconds += self._transfer_seconds(sent / plan.shard_size, _PCIE_GB_S)
        if plan.vllm == "server" and machines.split.has_servers:  # All serving nodes receive them at the same time.
            seconds += self._transfer_seconds(sent, _HTTP_GB_S)
        elif plan.vllm == "server":  # One rank broadcasts them with NCCL.
            seconds += self._transfer_seconds(sent, self._link_gb_s(machines.devices + 1))
        if plan.vllm_sleep:
            seconds += _SLEEP_SECONDS + self._transfer_seconds(
                2 * offloaded_bytes(self._job, machines, plan), _PCIE_GB_S
            )
        return seconds

    def step_seconds(self, generation: GenerationEstimate | None) -> float:
        rollouts = self._work.rollouts
        if not (rollouts and generation):
            return self._training_seconds()
        training = rollouts.updates_per_step * self._training_seconds()
        if self._plan.vllm == "none":
            return training + self._generation_seconds(generation)
        engine = vllm_engine(self._job, self._machines, self._plan)
        generating = vllm_seconds(engine, self._machines, self._plan, self._scenario)
        overlaps = self._plan.vllm == "server" and rollouts.max_staleness
        return (max(training, generating) if overlaps else training + generating) + self._weight_update_seconds()

    def tokens_per_second(self, generation: GenerationEstimate | None) -> float:
        """Return the tokens per second and process. A shared token counts each time, as in metrics.jsonl."""
        return self._work.batch_size * self._work.mean_length / self._machines.ranks / self.step_seconds(generation)

    def hours(self, steps: int, generation: GenerationEstimate | None) -> float:
        """Return the time of the whole job, with its start and the download of the model in bfloat16."""
        parameters = self._job.shape.parameters
        if (reference := self._job.reference) and reference.is_second_model:
            parameters += reference.shape.parameters
        download = 2 * parameters / (self._scenario.download_gb_s * _GB)
        work = self._job.workload
        # Before step 1, the job runs its longest example twice, to see that it fits.
        probe = 2 * self.example_seconds(work.max_length) if work.is_long and self._machines.on_gpu else 0
        return (self._scenario.start_seconds + download + probe + steps * self.step_seconds(generation)) / 3600
