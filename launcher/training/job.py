"""One worker's part in a training job, from joining the others to the finished model."""

import gc
import logging
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from datetime import timedelta

import torch

from launcher.data.examples import DataProfile
from launcher.data.prepare import PreparedData, prepare
from launcher.planning.choices import Choices, choose
from launcher.planning.hardware import Instance
from launcher.recipe.schema import Config
from launcher.runs.outputs import Outputs, Progress
from launcher.support.errors import EXIT_STOPPED
from launcher.training.checkpoints.library import Checkpoints
from launcher.training.checkpoints.saver import Saver
from launcher.training.claim import claim_outputs
from launcher.training.export import write_results
from launcher.training.failures import Whereabouts
from launcher.training.generate import show_before_and_after
from launcher.training.layout import Layout, Place
from launcher.training.loop import Loop
from launcher.training.metrics import Metrics
from launcher.training.model.build import build_model
from launcher.training.model.earlier_adapter import load_adapter
from launcher.training.model.source import ModelSource
from launcher.training.objectives.next_token import NextToken
from launcher.training.optimizer import optimizer_for
from launcher.training.passes import Interrupted, Passes
from launcher.training.schedule import Schedule
from launcher.training.techniques.choice import require_installed, technique_for
from launcher.training.techniques.protocol import Parts

logger = logging.getLogger(__name__)


def _found_node(layout: Layout, devices: int) -> Instance:
    if layout.device.type != "cuda":
        return Instance("this node", gpu_count=0)
    # What others hold is out of reach. Our own CUDA context is in the plan, so it counts as free.
    free_mib = int(layout.gather(torch.cuda.mem_get_info()[0] / 2**20).min())
    return Instance("this node", devices, gpu=torch.cuda.get_device_name(), gpu_memory_mib=free_mib)


class Job:
    def __init__(self, config: Config, place: Place, where: Whereabouts, stop_requested: Callable[[], bool]) -> None:
        self._config, self._place, self._where, self._stop_requested = config, place, where, stop_requested
        self._outputs = Outputs.of(config)
        where.phase = "joining the other processes"
        self._layout = Layout(place, timedelta(minutes=config.recipes.trainer.timeout_minutes))
        self._first = place.rank == 0

    def _choose(self, data: PreparedData) -> Choices:
        """Decide again, on the hardware and the number of processes that the job really has."""
        devices, world_size = self._place.local_world_size, self._place.world_size
        node = _found_node(self._layout, devices)
        choices = choose(self._config, node, world_size // devices, devices, DataProfile.of(data.train))
        choices = self._layout.from_first_rank(choices)
        logger.info(
            "%s on %d x %s in %s: %d tokens a pass, activation checkpointing %s%s",
            choices.strategy, world_size, node.gpu or "CPU", choices.dtype, choices.micro_batch_tokens,
            "on" if choices.activation_checkpointing else "off", ", CPU offload" if choices.cpu_offload else "",
        )  # fmt: skip
        return choices

    def _train(self, data: PreparedData, schedule: Schedule, choices: Choices, checkpoints: Checkpoints) -> bool:
        recipe, layout = self._config.recipes, self._layout
        self._where.phase = "loading the model"
        require_installed(recipe)
        layout.form_groups(choices.shard_size, choices.cpu_offload)
        model, sharding = build_model(recipe, choices, layout, ModelSource(self._config))
        if recipe.model.adapter:
            load_adapter(model, recipe, layout)
        optimizer = optimizer_for(model.trained_parameters(), recipe.training, layout)
        saver = Saver(checkpoints, optimizer, layout, recipe.exp_manager)
        passes = Passes(model, sharding, layout, NextToken(), choices, self._stop_requested)
        parts = Parts(self._config, data, schedule, layout, model, sharding, passes, checkpoints, self._stop_requested)
        self._where.phase = f"setting up {recipe.technique.name}"
        with closing(technique_for(parts)) as technique:
            started = time.perf_counter()
            try:
                technique.look_ahead()
            except Interrupted:
                return False
            seconds_ahead = time.perf_counter() - started
            self._where.phase = "loading a checkpoint"
            step, earlier = saver.restore()
            return Loop(
                recipe=recipe,
                layout=layout,
                train=data.train,
                val=data.val,
                schedule=schedule,
                technique=technique,
                optimizer=optimizer,
                saver=saver,
                metrics=Metrics(self._outputs.metrics_file, earlier, schedule.total_steps) if self._first else None,
                where=self._where,
                stop_requested=self._stop_requested,
                step=step,
                seconds_ahead=seconds_ahead,
            ).run()

    def _note(self, progress: Progress) -> Progress:
        if self._first:
            self._outputs.write_progress(progress)
        return progress

    def run(self) -> int:
        """Returns the exit status."""
        config, layout = self._config, self._layout
        self._where.phase = "opening the output folder"
        progress = layout.from_first_rank(claim_outputs(config, self._outputs) if self._first else None)
        assert progress and progress.checkpoints
        if progress.state == "finished":
            logger.info("This run is finished already: %s", self._outputs.model_dir)
            layout.close()
            return 0
        checkpoints = Checkpoints(progress.checkpoints)
        self._where.phase = "reading the data"
        data = prepare(config)
        schedule, choices = Schedule(config.recipes, len(data.train)), self._choose(data)
        planned = {"dtype": choices.dtype, "predicted_peak_memory_gib": choices.predicted_peak_memory_gib}
        progress = self._note(replace(progress, total_steps=schedule.total_steps, **planned))  # type: ignore[arg-type]
        complete = self._train(data, schedule, choices, checkpoints)
        progress = replace(progress, measured_peak_memory_gib=float(layout.gather(layout.peak_memory_gib()).max()))
        if not complete:
            self._note(replace(progress, state="stopped"))
            logger.info("Stopped. The same command continues this run.")
        # Writing the model can take longer than any collective would wait.
        layout.close()
        if not complete:
            return EXIT_STOPPED
        if self._first:
            self._where.phase = "writing the model"
            gc.collect()
            torch.cuda.empty_cache()
            write_results(config, self._outputs, checkpoints, schedule.total_steps, getattr(torch, choices.dtype))
            self._note(replace(progress, state="finished"))
            if config.recipes.exp_manager.show_sample:
                show_before_and_after(config, self._outputs, (data.val or data.train)[0])
        return 0
