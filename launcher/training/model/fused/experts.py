"""Mixtures of experts as grouped matmuls in the compute dtype, with one kernel each way for the activation.

The router's scores weigh the activation and not the output. That is the same, because the down projection is linear,
and so no output has to be saved for the router's gradient.
"""

import inspect
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from launcher.training.model.autocast import autocast_dtype
from launcher.training.model.compiling import fused
from launcher.training.model.fused.experts_projection import Adapter, Projection, Routing

_NO_ADAPTERS: Mapping[str, Adapter] = MappingProxyType({})


@fused
def _glu(gate_up: torch.Tensor, scores: torch.Tensor, activation: nn.Module) -> torch.Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return activation(gate) * up * scores


@fused
def _glu_of_weighted(gate_up: torch.Tensor, scores: torch.Tensor, activation: nn.Module) -> torch.Tensor:
    """Llama 4 weighs each expert's input, which is the same as weighing the output of its up projection."""
    gate, up = (gate_up * scores).chunk(2, dim=1)
    return activation(gate) * up


@fused
def _ungated(up: torch.Tensor, scores: torch.Tensor, activation: nn.Module) -> torch.Tensor:
    return activation(up) * scores


@fused
def _clamped_glu(
    gate_up: torch.Tensor,
    scores: torch.Tensor,
    bias: torch.Tensor | None,
    expert_ids: torch.Tensor,
    alpha: float,
    limit: float,
) -> torch.Tensor:
    """The activation of gpt-oss, whose gate and up columns alternate."""
    if bias is not None:
        gate_up = gate_up + bias[expert_ids[:, 0]]
    gate, up = gate_up.unflatten(1, (-1, 2)).unbind(2)
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(gate * alpha) * (up.clamp(-limit, limit) + 1) * scores


class _Rows(NamedTuple):
    routing: Routing
    scores: torch.Tensor  # (rows, 1)
    expert_ids: torch.Tensor  # (rows, 1)


def _sort_by_expert(expert_ids: torch.Tensor, scores: torch.Tensor, expert_count: int) -> _Rows:
    """Sort the router's (tokens, experts per token) choices into rows. Narrow keys make a radix sort short."""
    sorted_ids, order = expert_ids.flatten().to(torch.int16).sort(stable=True)
    all_ids = torch.arange(expert_count, dtype=torch.int16, device=order.device)
    ends = torch.searchsorted(sorted_ids, all_ids, right=True, out_int32=True)
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    routing = Routing(order // expert_ids.shape[1], inverse.view(expert_ids.shape), ends)
    return _Rows(routing, scores.flatten().gather(0, order)[:, None], sorted_ids[:, None].long())


def _per_expert(expert_ids: torch.Tensor, values: torch.Tensor, expert_count: int) -> torch.Tensor:
    """Return a matrix with a column for each expert, which is zero where `expert_ids` does not name that expert."""
    return values.new_zeros(len(values), expert_count).scatter(1, expert_ids, values)


def _gpt_oss_activation(experts: Any, gate_up: torch.Tensor, rows: _Rows) -> torch.Tensor:
    bias = experts.gate_up_proj_bias.to(gate_up.dtype)
    if bias.requires_grad:  # Indexing would add up its gradient with atomics, slowly and in any order.
        gate_up.addmm_(_per_expert(rows.expert_ids, torch.ones_like(rows.scores), len(bias)), bias)
        bias = None
    return _clamped_glu(gate_up, rows.scores, bias, rows.expert_ids, experts.alpha, experts.limit)


def _class_name(module: nn.Module) -> str:
    return type_before_parametrizations(module).__name__


def _has_fused_weights(experts: nn.Module) -> bool:
    """Tell whether the weights are as transformers has them. A quantizer may have split them into linear layers."""
    return is_parametrized(experts, "down_proj") or isinstance(getattr(experts, "down_proj", None), torch.Tensor)


def _grouped_experts(
    experts: Any,
    hidden_states: torch.Tensor,
    expert_ids: torch.Tensor,
    scores: torch.Tensor,
    adapters: Mapping[str, Adapter] = _NO_ADAPTERS,
) -> torch.Tensor:
    is_llama4 = _class_name(experts) == "Llama4TextExperts"
    is_gpt_oss = _class_name(experts) == "GptOssExperts"
    has_gate = is_llama4 or experts.has_gate
    is_transposed = is_llama4 or experts.is_transposed
    up = Projection(experts, "gate_up_proj" if has_gate else "up_proj", is_transposed)
    down = Projection(experts, "down_proj", is_transposed)
    dtype = autocast_dtype(hidden_states)
    with torch.autocast(hidden_states.device.type, enabled=False):
        scores = scores.to(dtype)
        rows = _sort_by_expert(expert_ids, scores, experts.num_experts)
        values = up(hidden_states.to(dtype), rows.routing, adapters.get(up.name))
        bias = None
        if is_gpt_oss:
            values = _gpt_oss_activation(experts, values, rows)
            # This comes before the down projection, so that activation checkpointing can stop there.
            bias = _per_expert(expert_ids, scores, experts.num_experts) @ experts.down_proj_bias.to(dtype)
        elif is_llama4:
            values = _glu_of_weighted(values, rows.scores, experts.act_fn)
        else:
            values = (_glu if has_gate else _ungated)(values, rows.scores, experts.act_fn)
        outputs = down(values, rows.routing, adapters.get(down.name))
        return (outputs if bias is None else outputs.add_(bias)).to(hidden_states.dtype)


def _experts(experts: Any, *arguments: Any, **options: Any) -> torch.Tensor:
    forward = _grouped_experts if _has_fused_weights(experts) else type(experts).forward
    return forward(experts, *arguments, **options)


def runs_grouped(experts: Any) -> bool:
    """Tell whether an experts module, or the one within an adapter, runs `_grouped_experts` now."""
    if hasattr(experts, "get_base_layer"):
        experts = experts.get_base_layer()
    forward = inspect.unwrap(experts.forward)  # It may be tiled.
    return getattr(forward, "__func__", None) is _experts and _has_fused_weights(experts)


def _llama4_moe(moe: Any, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Send each token to its own experts. transformers sends it to all, and multiplies it by zero for the others."""
    if not runs_grouped(moe.experts):
        return type(moe).forward(moe, hidden_states)
    tokens = hidden_states.reshape(-1, moe.hidden_dim)
    all_scores, router_logits = moe.router(tokens)
    scores, expert_ids = all_scores.topk(moe.top_k, dim=1)
    return moe.shared_expert(tokens) + moe.experts(tokens, expert_ids, scores), router_logits


FORWARDS: dict[str, Callable[..., Any]] = {
    "Gemma4TextExperts": _experts,
    "GptOssExperts": _experts,
    "Llama4TextExperts": _experts,
    "Llama4TextMoe": _llama4_moe,
    "MixtralExperts": _experts,
    "NemotronHExperts": _experts,
    "Qwen3MoeExperts": _experts,
    "Qwen3_5MoeExperts": _experts,
}
