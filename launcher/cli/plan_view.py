"""Prints a plan for people, from the content of plan.json."""

import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from launcher.cli.output import print_table, print_text
from launcher.recipe.schema.evaluation import NO_MODEL
from launcher.recipe.schema.techniques.registry import TECHNIQUES, config_class
from launcher.support.text import format_count

Json = dict[str, Any]
# Each category in the memory bar has a letter as well as an ANSI color, so that it reads without color too.
_BAR_STYLES = {
    "weights": ("w", 34),
    "gradients": ("g", 35),
    "optimizer": ("o", 36),
    "activations": ("a", 32),
    "logits": ("l", 33),
    "communication": ("c", 94),
    "generation": ("k", 92),
    "overhead": ("x", 90),
}
_TIME_PARTS = {
    "attention": "attention",
    "all_to_all": "all-to-all",
    "tiling": "tiling",
    "activation_offload": "waiting for offloaded activations",
}
_MAX_BAR_WIDTH = 72
_MAX_SOURCES = 3


def _job_kind(plan: Json) -> str:
    name = plan.get("technique", "script")  # A managed service's plan has none, and runs no model of ours either.
    return config_class(name).job_kind if name in TECHNIQUES else "train"


def _runs_a_model(plan: Json) -> bool:
    return _job_kind(plan) == "train" or (_job_kind(plan) == "evaluate" and plan["model"] != NO_MODEL)


def _time(hours: Sequence[float] | None) -> str:
    if hours is None:
        return "unknown"
    scale, unit = (60, "min") if hours[1] < 2 else (1, "h")
    low, high = (f"{end * scale:,.{1 if end * scale < 10 else 0}f}" for end in hours)
    return f"{low} to {high} {unit}"


def _cost(usd: Sequence[float] | None) -> str:
    return "unknown" if usd is None else " to ".join(f"${end:,.{2 if usd[1] < 10 else 0}f}" for end in usd)


def _known_time_and_cost(plan: Json) -> list[str]:
    return [describe(plan[key]) for key, describe in (("hours", _time), ("usd", _cost)) if plan[key]]


def _parameters(plan: Json) -> str:
    trainable = f", {format_count(plan['trainable_parameters'])} trainable" if plan["trainable_parameters"] else ""
    return f"{format_count(plan['parameters'])} parameters{trainable}"


def _hardware(plan: Json) -> str:
    nodes = "this machine" if plan["instance_type"] == "local" else f"{plan['nodes']} x {plan['instance_type']}"
    return f"{nodes} ({plan['nodes'] * plan['devices']} x {plan['gpu'] or 'CPU process'})"


def _memory_options(plan: Json) -> list[str]:
    """Name the options that are on. The plan.json of an earlier release has only the last."""
    names = ["tiled MLP"] if plan.get("tiled_mlp") else []
    if plan.get("context_parallel", 1) > 1:
        names.append(f"context parallelism over {plan['context_parallel']}")
    if plan.get("activation_offload"):
        names.append("activation offload")
    return [*names, "CPU offload"] if plan["cpu_offload"] else names


def _execution(plan: Json) -> str:
    text: str = plan["strategy"]
    if text == "hsdp":
        text += f" in groups of {plan['shard_size']}"
    elif text == "diloco":
        text += f" with {plan['replicas']} replicas"
    text += f", {plan['dtype']}, {plan['micro_batch_tokens']:,} tokens per micro-batch"
    if plan["activation_checkpointing"]:
        layers = f" of {plan['checkpointed_layers']} layers" if plan.get("checkpointed_layers") else ""
        text += f", activation checkpointing{layers}"
    return ", ".join([text, *_memory_options(plan)])


def _generation(plan: Json) -> str:
    if plan["vllm"] == "none":
        return "the built-in generator"
    size = f"tensor parallel {plan['vllm_tensor_parallel']}"
    if plan["vllm"] == "colocate":
        sleeps = ", asleep during training" if plan["vllm_sleep"] else ""
        return f"vLLM on the training GPUs, {size}, {plan['vllm_memory_share']:.0%} of each GPU{sleeps}"
    if plan["vllm_server_nodes"]:
        return f"vLLM servers on {plan['vllm_server_nodes']} of the {plan['nodes']} nodes, {size}"
    if plan["vllm_server_gpus"]:
        return f"vLLM servers on {plan['vllm_server_gpus']} of each node's {plan['devices']} GPUs, {size}"
    return "the vLLM server at recipes.technique.vllm_url"


def _usage(needed: float, usable: float | None) -> str:
    return f"{needed:,.1f} GiB" if usable is None else f"{needed:,.1f} of {usable:,.1f} GiB"


def _peak(plan: Json) -> str:
    return _usage(plan["peak_memory_gib"], plan["usable_memory_gib"])


def _peak_per_device(plan: Json) -> str:
    return f"{_peak(plan)} per {'GPU' if plan['gpu'] else 'process'}"


def _step(plan: Json) -> str:
    bound = "up to " if plan["tokens_per_step_is_upper_bound"] else ""
    return (
        f"global batch size {plan['global_batch_size']:,}, learning rate {plan['learning_rate']:g}, "
        f"{bound}{plan['tokens_per_step']:,} tokens per step"
    )


def _data(plan: Json) -> str:
    sources = plan["data_sources"]
    more = f" and {len(sources) - _MAX_SOURCES} more" if len(sources) > _MAX_SOURCES else ""
    return ", ".join(sources[:_MAX_SOURCES]) + more or "none given"


def _dependence_note(plan: Json) -> str:
    settings = ", ".join(plan["layout_dependent_settings"])
    return f"The result depends on the micro-batches or the sharding, because of {settings}."


def print_plan_summary(plan: Json) -> None:
    """Print the few lines that a launch shows."""
    if not _runs_a_model(plan):
        return
    print_text(f"Plan: {_execution(plan)}, on {_hardware(plan)}.")
    if plan["peak_memory_gib"] is not None:
        print_text(f"      {'; '.join([_parameters(plan), _peak_per_device(plan), *_known_time_and_cost(plan)])}.")
    if plan.get("global_batch_size"):  # An evaluation has none, nor has the plan.json of an earlier release.
        print_text(f"      Data: {_data(plan)}; {_step(plan)}.")
    if plan.get("generator"):
        print_text(f"      Generation: {_generation(plan)}.")
    if plan.get("layout_dependent_settings"):
        print_text(f"      {_dependence_note(plan)}")


def _bar_segment(category: str, width: int) -> str:
    letter, color = _BAR_STYLES[category]
    return letter * width if os.environ.get("NO_COLOR") or not width else f"\033[{color}m{letter * width}\033[0m"


def _print_bar(sizes: dict[str, float], usable: float) -> None:
    width = max(20, min(_MAX_BAR_WIDTH, shutil.get_terminal_size().columns - 4))
    scale = width / max(usable, sum(sizes.values()))
    edges = [round(edge * scale) for edge in accumulate(sizes.values(), initial=0.0)]
    bar = "".join(_bar_segment(name, end - start) for name, (start, end) in zip(sizes, pairwise(edges), strict=True))
    print(f"  {bar}{'.' * (width - edges[-1])}")
    label = f"{usable:,.1f} GiB usable"
    limit = max(1, round(usable * scale))
    print(f"  {label} ^".rjust(limit + 2) if limit > len(label) + 2 else f"  {'^':>{limit}} {label}")


def _print_memory(plan: Json) -> None:
    sizes = {name: size for name, size in plan["memory_gib"].items() if size}
    print(f"\nPeak memory: {_peak_per_device(plan)}")
    has_bar = sys.stdout.isatty() and plan["usable_memory_gib"]
    if has_bar:
        _print_bar(sizes, plan["usable_memory_gib"])
    for name, size in sizes.items():
        legend = f"{_bar_segment(name, 1)} " if has_bar else ""
        print(f"  {legend}{'CUDA overhead' if name == 'overhead' and plan['gpu'] else name:<15}{size:>9,.2f}")
    for other in plan["layouts"]:
        if other["strategy"] != plan["strategy"] or plan["cpu_offload"]:
            verdict = "fits too" if other["fits"] else "does not fit"
            if other["tight"]:
                verdict = "leaves little room"
            print(f"  {other['strategy']} would take {other['peak_memory_gib']:,.1f} GiB: it {verdict}.")
    long_context = plan.get("long_context") or {}
    offloaded = long_context.get("offloaded_activations_gib")
    part = f", with {offloaded:,.1f} GiB of offloaded activations" if offloaded else ""
    print(f"\nHost RAM     {_usage(plan['host_ram_gib'], plan['usable_host_ram_gib'])} per node{part}")
    if _job_kind(plan) == "train":
        print(f"Checkpoints  {plan['checkpoint_disk_gib']:,.1f} GiB of disk")
    if speed := plan.get("tokens_per_second"):
        print(f"Speed        {speed[0]:,.0f} to {speed[1]:,.0f} tokens/s per {'GPU' if plan['gpu'] else 'process'}")
    if shares := long_context.get("time_shares"):
        parts = [f"{share:.0%} {_TIME_PARTS[name]}" for name, share in shares.items() if share >= 0.005]
        print_text(f"Step         {', '.join(parts) or 'under 1% for long context'}")
    if minutes := long_context.get("longest_example_minutes"):
        print(f"Longest      {_time([end / 60 for end in minutes])} for one example")
    if plan["fits"] is not False:
        print(f"Time         {_time(plan['hours'])}\nCost         {_cost(plan['usd'])}")


def _print_job(plan: Json) -> None:
    size = f": {_parameters(plan)}" if plan["parameters"] else ""
    print(f"Model        {plan['model']}{size}")
    if _job_kind(plan) == "train":
        print_text(f"Job          {plan['technique']} with {plan['tuning']} on {_hardware(plan)}")
        print_text(f"Data         {_data(plan)}\nTraining     {_step(plan)}")
    else:
        precision = " in 4 bits" if plan["tuning"] == "qlora" else ""
        print_text(f"Job          {plan['technique']}{precision} on {_hardware(plan)}")
    print_text(f"Parallelism  {_execution(plan)}")
    if plan.get("generator"):
        print_text(f"Generation   {_generation(plan)}")
    if plan["layout_dependent_settings"]:
        print_text(f"             {_dependence_note(plan)}")


def print_plan(plan: Json) -> None:
    """Print what `hyperlaunch plan` shows."""
    if _runs_a_model(plan):
        _print_job(plan)
    else:
        job = "Scoring given answers" if _job_kind(plan) == "evaluate" else "Your own script"
        print(f"{job} on {_hardware(plan)}: there is nothing to plan.")
    if plan["memory_gib"]:
        _print_memory(plan)
    if plan["assumptions"]:
        print_text("\n  ".join(["\nAssumptions", *plan["assumptions"]]))
    verdict = [*plan["problems"], *plan["warnings"]]
    if plan["fits"] and not plan["alternatives"]:
        verdict.append("It fits.")
    if verdict:
        print_text("\n".join(["", *verdict]))
    if plan["alternatives"]:
        print("\nEach of these fits. Add one to the command:")
    elif plan["fits"] is False:
        print("No nearby job was found that fits.")
    for other in plan["alternatives"]:
        memory = ", ".join([_peak(other), *_memory_options(other)])
        print(f"  {shlex.join(other['overrides'])}")
        print_text(f"      {other['description']}: {', '.join([memory, *_known_time_and_cost(other)])}")


def print_ranking(rows: Sequence[Json]) -> None:
    if not rows:
        print("\nNo instance type is known to hold this job.")
        return
    table = [("instance_type", "nodes", "parallelism", "memory", "$/hour", "time", "cost")]
    for row in rows:
        price = "unknown" if row["usd_per_hour"] is None else f"{row['usd_per_hour']:,.2f}"
        strategy = f"{row['strategy']}+offload" if row["cpu_offload"] else row["strategy"]
        if row["context_parallel"] > 1:
            strategy += f"+cp{row['context_parallel']}"
        time = _time(row["hours"])
        table.append((row["instance_type"], str(row["nodes"]), strategy, _peak(row), price, time, _cost(row["usd"])))
    print("\nInstance types, the cheapest for this job first:")
    print_table(table, indent="  ")
