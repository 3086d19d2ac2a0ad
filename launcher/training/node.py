"""What a job does on each node: get the data and the model ready, then start the workers."""

import logging
import os
import sys
import threading
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

from launcher.data.lookups import remember_lookups
from launcher.data.model.s3_inputs import download_s3_models
from launcher.planning.device_split import DeviceSplit, split_devices
from launcher.recipe.saved import read_saved
from launcher.recipe.schema import Config
from launcher.recipe.schema.base import BUILTIN
from launcher.recipe.schema.recipe import ResolvedEvaluation, recovers_in_memory
from launcher.recipe.schema.techniques.other_jobs import ScriptConfig
from launcher.recipe.secrets import export_inline_secrets, reveal
from launcher.runs.folder import RunFolder
from launcher.runs.outputs import OutputFolder, RunState
from launcher.runs.ownership import Owner, is_in_use
from launcher.support.errors import EXIT_STOPPED, Refusal
from launcher.support.process import import_without_gc
from launcher.support.resources import COLLECTION
from launcher.training.failures import Phase, report
from launcher.training.node_count import require_nodes, started_nodes
from launcher.training.outputs.claim import lock_outputs
from launcher.training.processes.devices import count_gpus
from launcher.training.processes.loopback import bind_to_loopback, is_single_node
from launcher.training.processes.signals import on_stop_signal
from launcher.training.processes.supervisors import run_elastic_agent, run_hyperpodrun
from launcher.training.trackers.job_record import begin_job, end_job, record_data

logger = logging.getLogger(__name__)


def _split_devices(config: Config, gpus: int) -> DeviceSplit:
    """Return the devices that train and serve, and divide this node's CPU threads among them."""
    torch = import_without_gc("torch")
    split = replace(split_devices(config.recipes, gpus), nodes=started_nodes())
    devices = split.devices
    if 0 < gpus < devices:
        raise Refusal(f"recipes.trainer.devices is {devices}, but this node has {gpus} GPUs.")
    rollouts = config.recipes.technique.compute_profile().rollouts
    if problems := split.problems(rollouts.vllm_tensor_parallel if rollouts else None):
        raise Refusal(*problems)
    if devices > 1:
        os.environ.setdefault("OMP_NUM_THREADS", str(max(torch.get_num_threads() // devices, 1)))
    return split


def _may_continue_a_run(config: Config) -> bool:
    """Tell whether training has started before, or may have: checkpoints elsewhere outlive the output folder."""
    outputs = OutputFolder.of(config)
    has_started = outputs.data_file.exists() or outputs.metrics_file.exists()
    return has_started or bool(config.recipes.run.extends.checkpoint or config.recipes.exp_manager.checkpoint_dir)


@remember_lookups()
def _prepare_inputs(config: Config, phase: Phase) -> None:
    """Tokenize the data and download the model, before any collective could time out waiting for that.

    The data comes first, so that bad data is found before any weight is fetched.
    """
    phase.name = "fetching the model"
    download_s3_models(config)  # The data needs the tokenizer, which may be inside an archive.
    if ResolvedEvaluation(config.recipes):
        from launcher.training.evaluation.inputs import prepare_evaluation

        prepare_evaluation(config, phase)
    if config.recipes.technique.job_kind == "evaluate":
        return
    phase.name = "reading the data"
    from launcher.data.prepare import prepare

    prepare(config, log_report=True, is_new_run=not _may_continue_a_run(config))
    record_data(config)
    phase.name = "fetching the model"
    source = import_without_gc("launcher.training.model.source").ModelSource(config)
    logger.debug("Weights: %s", source.weight_files)
    import_without_gc("launcher.training.model.teacher_files").download_teacher(config)


def _run_script(
    config: Config, recipe_file: Path, script: ScriptConfig, devices: int, supervisor: str, phase: Phase
) -> int:
    path = Path(script.entry_script)
    if script.entry_script.startswith(BUILTIN):
        path = COLLECTION / "scripts" / f"{script.entry_script.removeprefix(BUILTIN)}.py"
    if not path.is_file():
        raise Refusal(f"recipes.technique.entry_script: {script.entry_script} does not exist on this node.")
    program = [str(path), *map(reveal, script.args)]
    phase.name = "running the workers"
    outputs = OutputFolder.of(config)
    outputs.write_state(RunState("running"))
    if supervisor == "hyperpodrun":
        os.environ["PYTHONSAFEPATH"] = "1"
        status = run_hyperpodrun(config, devices, ["-m", "launcher.training.script_worker", str(recipe_file), *program])
        if status:
            outputs.write_state(RunState("stopped"))
        return status
    status = run_elastic_agent(config, devices, program)
    outputs.write_state(RunState("stopped" if status else "finished"))
    return status


def _run_workers(config: Config, recipe_file: Path, devices: int, supervisor: str) -> int:
    program = ["-m", "launcher.training.worker", str(recipe_file)]
    os.environ["PYTHONSAFEPATH"] = "1"  # So that no `launcher` folder in the working directory replaces ours.
    if supervisor == "hyperpodrun":
        return run_hyperpodrun(config, devices, program)
    checkpointless = recovers_in_memory(config.recipes)
    if not checkpointless and (devices > 1 or not is_single_node()):
        return run_elastic_agent(config, devices, program)
    stop = threading.Event()
    on_stop_signal(stop.set)
    if checkpointless:
        from launcher.training.fault_tolerance.agent import Agent, WorkerPool

        with closing(WorkerPool(recipe_file, config.recipes.checkpointless.warm_spare)) as pool:
            return Agent(config, devices, pool.start, stop).run()
    # A single worker needs no supervisor, and this process has loaded the libraries already.
    import_without_gc("launcher.training.job")
    from launcher.training.distributed.parallel_dims import RankInfo
    from launcher.training.worker import run_job

    return run_job(config, RankInfo(), stop)


def _run(config: Config, recipe_file: Path, supervisor: str, phase: Phase) -> int:
    if supervisor != "hyperpodrun":
        require_nodes(config, started_nodes())
        bind_to_loopback(config)
    gpus = count_gpus(config)
    split = _split_devices(config, gpus)
    technique = config.recipes.technique
    if isinstance(technique, ScriptConfig):
        return _run_script(config, recipe_file, technique, split.devices, supervisor, phase)

    def train() -> int:
        _prepare_inputs(config, phase)
        phase.name = "running the workers"
        return _run_workers(config, recipe_file, split.training_devices, supervisor)

    if not split.has_servers:
        return train()
    from launcher.training.vllm_servers.node_roles import NodeWithServers

    return NodeWithServers(config, split, gpus, phase, train).run()


def _run_and_record(config: Config, recipe_file: Path, supervisor: str) -> int:
    """Run the job, and record how it ended: in failure.json, state.json, the report and the trackers."""
    outputs = OutputFolder.of(config)
    phase = Phase("starting")
    try:
        begin_job(recipe_file, supervisor)
        outputs.clear_failure()
        status = _run(config, recipe_file, supervisor, phase)
    except SystemExit as stopped:  # A signal came before there was anything to save.
        if stopped.code != EXIT_STOPPED:
            raise
        status = EXIT_STOPPED
        if outputs.read_state() is None:
            outputs.write_state(RunState("stopped"))
    except Exception as error:
        status = report(outputs, phase, error)
    if status not in (0, EXIT_STOPPED) and (state := outputs.read_state()) and state.state != "finished":
        outputs.write_state(replace(state, state="failed"))
    end_job(config, status)
    return status


def _outputs_for_refusal(config: Config) -> OutputFolder | None:
    """Return where a job that was refused its output folder can say why: its run folder, if that is not in use."""
    folder = RunFolder(Path(Owner.of(config).run))
    own = OutputFolder(folder.path)
    return own if folder.recipe_file.exists() and not is_in_use(own) else None


def run_node(recipe_file: Path, supervisor: str) -> int:
    """Lock the output folder, run this node's workers, and return the exit status."""
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:  # Micro-batches differ in length, which fragments memory.
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    config = read_saved(recipe_file)
    export_inline_secrets(config)
    multi_node = config.recipes.node_range[1] > 1 or not is_single_node()
    with ExitStack() as held:
        try:
            lock_outputs(config, OutputFolder.of(config), held, multi_node=multi_node)
        except Exception as error:
            status = report(_outputs_for_refusal(config), Phase("opening the output folder"), error)
        else:
            if (own := _outputs_for_refusal(config)) and not own.state_file.exists():
                with suppress(OSError):
                    own.failure_file.unlink()  # An earlier refusal may have left it.
            status = _run_and_record(config, recipe_file, supervisor)
    with suppress(OSError):  # The terminal may have been closed.
        sys.stdout.flush()
    return status
