"""`recipes`: the recipe as a whole, with the rules and defaults that span several of its sections."""

import re
from fnmatch import fnmatchcase
from operator import attrgetter
from typing import TYPE_CHECKING, Annotated, Self, Union

from pydantic import AfterValidator, Field, model_validator

from launcher.recipe.schema.base import BUILTIN, RUNTIME_ONLY, Section, as_list
from launcher.recipe.schema.best_step import BestMetric, infer_greater_is_better
from launcher.recipe.schema.data import Data
from launcher.recipe.schema.evaluation import NO_MODEL, Evaluation, Grader
from launcher.recipe.schema.model import Model, Tuning
from launcher.recipe.schema.recovery import Checkpointless, Diloco
from launcher.recipe.schema.techniques import user_code
from launcher.recipe.schema.techniques.base import TechniqueConfig
from launcher.recipe.schema.techniques.registry import TECHNIQUES, config_class
from launcher.recipe.schema.techniques.user_code import ACCURACY, INFERENCE, PERPLEXITY, TEXT_METRICS, NamedFiles
from launcher.recipe.schema.training import ElasticPolicy, ExpManager, TrainerConfig, TrainingConfig

_MAX_NAME_BYTES = 200  # File systems allow 255, and a hash or a date may be added.
_EVALUATION = "recipes.evaluation."

if TYPE_CHECKING:
    AnyTechnique = TechniqueConfig
else:
    AnyTechnique = Annotated[Union[tuple(map(config_class, TECHNIQUES))], Field(discriminator="name")]  # noqa: UP007


def folder_name(name: str) -> str:
    """Check that a run name can be the name of one folder."""
    if not name.strip() or name.startswith(".") or re.search(r"[/\\\x00-\x1f]", name):
        raise ValueError("must be one folder's name, with no slash and no leading dot; base_results_dir sets the place")
    if len(name.encode()) > _MAX_NAME_BYTES:
        raise ValueError(f"must be at most {_MAX_NAME_BYTES} bytes long")
    return name


RunName = Annotated[str, AfterValidator(folder_name)]


class Extends(Section):
    """`recipes.run.extends`: the finished run that this one trains on from. `hyperlaunch extend` fills it in."""

    checkpoint: Annotated[str | None, RUNTIME_ONLY] = Field(default=None, pattern=r"./step-\d+$")
    """Filled in by `extend`: the earlier run's last checkpoint, as the job sees it. It is only read."""
    fingerprint: str | None = None
    """Filled in by `extend`: a hash of the earlier run's settings, data and last step."""
    inputs: Annotated[dict[str, str], RUNTIME_ONLY] = Field(default_factory=dict)
    """Filled in by `extend`: fingerprints of the earlier run's data, model and adapter, which must not change."""

    @model_validator(mode="after")
    def _check_complete(self) -> Self:
        if bool(self.checkpoint) != bool(self.fingerprint):
            raise ValueError("is filled in by `hyperlaunch extend RUN`. Use that command instead")
        return self


class RunSettings(Section):
    """`recipes.run`: the run's name and seed."""

    name: Annotated[RunName | None, RUNTIME_ONLY] = None
    """The run folder's name. By default `name_prefix` and a hash of the settings and data that affect the model."""
    name_prefix: Annotated[RunName | None, RUNTIME_ONLY] = None
    """The start of the default name. By default the model, technique and tuning."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """The random seed for data shuffling and adapter initialization."""
    fresh_at: Annotated[str | None, RUNTIME_ONLY] = None
    """Filled in by `fresh=true`. The job sets aside outputs from before this time."""
    inputs: Annotated[dict[str, str], RUNTIME_ONLY] = Field(default_factory=dict)
    """Filled in at launch: fingerprints of the data, the model and the adapter. The job refuses one that changed."""
    extends: Extends = Extends()


class Recipe(Section):
    """What to train or evaluate, and how."""

    run: RunSettings = RunSettings()
    model: Model
    tuning: Tuning
    technique: AnyTechnique
    data: Data = Data()
    training: TrainingConfig = TrainingConfig()
    evaluation: Evaluation = Evaluation()
    trainer: Annotated[TrainerConfig, RUNTIME_ONLY] = TrainerConfig()
    exp_manager: Annotated[ExpManager, RUNTIME_ONLY] = ExpManager()
    elastic_policy: Annotated[ElasticPolicy, RUNTIME_ONLY] = ElasticPolicy()
    checkpointless: Annotated[Checkpointless, RUNTIME_ONLY] = Checkpointless()
    diloco: Diloco = Diloco()

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.training.cpu_offload is True and self.trainer.strategy == "ddp":
            raise ValueError("training.cpu_offload needs sharding: set recipes.trainer.strategy=fsdp")
        if self.training.fp8 and self.tuning.method == "qlora":
            raise ValueError("training.fp8 does not apply to 4-bit weights: set tuning=lora, or remove it")
        if self.model.adapter:
            self.tuning.require_able_to_continue(self.model.adapter)
        min_nodes, max_nodes = self.node_range
        if min_nodes > max_nodes:
            raise ValueError("elastic_policy.min_nodes is above trainer.num_nodes: set elastic_policy.max_nodes")
        if self.trainer.strategy == "diloco":
            self._check_diloco()
        elif recovers_in_memory(self):
            self._check_checkpointless()
        self._check_vllm_servers()
        if self.chooses_best_step:
            self._check_best_metric()
        ResolvedEvaluation(self).check()
        return self

    def _check_best_metric(self) -> None:
        if self.data.val is None and not self.data.val_fraction:
            raise ValueError(
                "early stopping and keep_best need validation data: set recipes.data.val or recipes.data.val_fraction"
            )
        name = self.best_metric.name
        known = self.technique.validation_metrics()
        if not (self.training.callbacks or any(fnmatchcase(name, pattern) for pattern in known)):
            raise ValueError(
                f"exp_manager.best_metric: technique={self.technique.name} has no validation metric {name}. "
                f"Choose among {', '.join(known)}, or add the metric with recipes.training.callbacks"
            )
        if self.exp_manager.greater_is_better == "auto" and infer_greater_is_better(name) is None:
            raise ValueError(
                f"the name {name} does not tell whether higher is better: "
                "set recipes.exp_manager.greater_is_better to true or false"
            )

    def _check_vllm_servers(self) -> None:
        rollouts = self.technique.compute_profile().rollouts
        if not (rollouts and rollouts.starts_servers):
            return
        if rollouts.vllm_server_gpus and rollouts.vllm_server_nodes:
            raise ValueError("set only one of recipes.technique.vllm_server_gpus and .vllm_server_nodes")
        if self.elastic_policy.is_elastic:
            raise ValueError(
                "an elastic job cannot start vLLM servers: set recipes.elastic_policy.is_elastic=false, "
                "or recipes.technique.vllm=colocate"
            )
        if self.trainer.strategy == "diloco":
            raise ValueError("DiLoCo's replicas cannot start vLLM servers: set recipes.technique.vllm=colocate")
        if rollouts.vllm_server_nodes >= self.trainer.num_nodes:
            raise ValueError(
                f"technique.vllm_server_nodes={rollouts.vllm_server_nodes} leaves none of the job's "
                f"{self.trainer.num_nodes} node(s) to train: raise recipes.trainer.num_nodes, which counts both kinds"
            )

    def _check_diloco(self) -> None:
        if self.technique.job_kind != "train":
            raise ValueError(f"trainer.strategy=diloco needs a technique that we train, not {self.technique.name}")
        if self.node_range != (1, 1):
            raise ValueError(
                "under trainer.strategy=diloco each job has one node: set recipes.trainer.num_nodes=1, without "
                "elastic_policy, and give the number of jobs as recipes.diloco.replicas"
            )
        if self.chooses_best_step or self.training.callbacks or self.run.extends.checkpoint:
            raise ValueError(
                "DiLoCo's replicas are separate jobs whose weights differ within a round, so they cannot use early "
                "stopping, keep_best, callbacks or `extend`: remove those, or choose another recipes.trainer.strategy"
            )
        rollouts = self.technique.compute_profile().rollouts
        if rollouts and rollouts.max_staleness:
            raise ValueError("DiLoCo replaces the weights between steps: set recipes.technique.max_staleness=0")
        if self.checkpointless.enabled:
            raise ValueError("a DiLoCo replica recovers from the store: set recipes.checkpointless.enabled=false")
        if self.training.global_batch_size < self.diloco.replicas:
            raise ValueError(
                f"training.global_batch_size ({self.training.global_batch_size}) is too small to share among "
                f"{self.diloco.replicas} diloco.replicas"
            )

    def _check_checkpointless(self) -> None:
        needs = "checkpointless recovery"
        if self.elastic_policy.is_elastic:
            raise ValueError(f"{needs} keeps the number of nodes: set recipes.elastic_policy.is_elastic=false")
        rollouts = self.technique.compute_profile().rollouts
        if rollouts and rollouts.updates_per_step > 1:
            raise ValueError(
                f"{needs} cannot redo a step that has updated the weights: set recipes.technique.updates_per_step=1"
            )
        if rollouts and rollouts.requires_vllm:
            raise ValueError(f"{needs} cannot rebuild vLLM's process groups: set recipes.technique.vllm=none")

    @property
    def keeps_best(self) -> bool:
        """Whether model/ is written from the best step instead of the last."""
        keep_best = self.exp_manager.keep_best
        return self.training.early_stopping_patience is not None if keep_best == "auto" else keep_best

    @property
    def chooses_best_step(self) -> bool:
        """Whether training follows `best_metric`, to keep the best step or to stop early."""
        stops_early = self.training.early_stopping_patience is not None
        return self.technique.job_kind == "train" and (self.keeps_best or stops_early)

    @property
    def best_metric(self) -> BestMetric:
        name = self.exp_manager.best_metric or self.technique.validation_metrics()[0]
        given = self.exp_manager.greater_is_better
        return BestMetric(name, bool(infer_greater_is_better(name)) if given == "auto" else given)

    @property
    def node_range(self) -> tuple[int, int]:
        """The minimum and maximum number of nodes."""
        nodes = self.trainer.num_nodes
        policy = self.elastic_policy
        return (policy.min_nodes, policy.max_nodes or nodes) if policy.is_elastic else (nodes, nodes)

    def unused_keys(self) -> dict[str, str]:
        unused = {} if self.trainer.strategy == "diloco" else {"diloco": "trainer.strategy is not diloco"}
        if self.technique.job_kind != "train":
            unused["checkpointless"] = f"technique={self.technique.name} has no training state of ours to recover"
            keys = ["exp_manager.keep_best", "training.early_stopping_patience", "training.callbacks", "run.extends"]
            keys += ["training.fp8", "training.tiled_mlp", "training.activation_offload", "trainer.context_parallel"]
            unused |= dict.fromkeys(keys, f"technique={self.technique.name} does not run our training loop")
        if not self.chooses_best_step:
            keys_of_best = ("exp_manager.best_metric", "exp_manager.greater_is_better")
            unused |= dict.fromkeys(keys_of_best, "neither keep_best nor early stopping is on")
        unused |= ResolvedEvaluation(self).unused_keys()
        if not self.tuning.uses_adapters:
            unused["exp_manager.merge"] = "full tuning already writes the full model to model/"
        if self.data.val is None and not self.data.val_fraction:
            unused |= dict.fromkeys(("training.val_steps", "training.val_at_start"), "there is no validation data")
        return unused


def recovers_in_memory(recipe: Recipe) -> bool:
    return recipe.checkpointless.enabled and recipe.technique.job_kind == "train"


def replaces_nodes(recipe: Recipe) -> bool:
    return recovers_in_memory(recipe) and recipe.trainer.num_nodes > 1


def replica_count(recipe: Recipe) -> int:
    """Return the number of jobs in the run, which is 1 without DiLoCo."""
    return recipe.diloco.replicas if recipe.trainer.strategy == "diloco" else 1


def replicas_here(recipe: Recipe) -> int:
    """Return how many jobs share this machine under the local backend. One that is launched alone has it to itself."""
    return 1 if recipe.diloco.replica is not None and recipe.diloco.run is None else replica_count(recipe)


class ResolvedEvaluation:
    """`recipes.evaluation` with the defaults that depend on other sections. It is falsy if nothing is evaluated."""

    def __init__(self, recipe: Recipe) -> None:
        self.settings = recipe.evaluation
        self.is_standalone = recipe.technique.job_kind == "evaluate"  # Otherwise it runs after training.
        self._recipe = recipe
        self._training_rewards = recipe.technique.reward_profile()

    def __bool__(self) -> bool:
        settings = self.settings
        if self._recipe.technique.job_kind != "train":
            return self.is_standalone
        if settings.at_end == "auto":
            return bool(settings.data or settings.metrics or settings.benchmarks or settings.judge)
        return settings.at_end

    @property
    def data_key(self) -> str | None:
        """The key that names the examples to score. After training, `data.train` means its held-out part."""
        settings = self.settings
        if not self or (settings.benchmarks and not (settings.data or settings.metrics or settings.judge)):
            return None
        data = self._recipe.data
        sources = {"evaluation.answers": settings.answers, "evaluation.data": settings.data, "data.val": data.val}
        if self.is_standalone or data.val_fraction:
            sources["data.train"] = data.train
        return next((key for key, source in sources.items() if source), "evaluation.data")

    def _is_raw_text(self, data_key: str) -> bool:
        if self._recipe.technique.data_kind == "text" or self._recipe.data.columns.text:
            return True
        sources = as_list(attrgetter(data_key)(self._recipe))
        return bool(sources) and all(source.endswith((".txt", ".txt.gz")) for source in sources)

    @property
    def judge(self) -> Grader | None:
        rewards = self._training_rewards
        if rewards and rewards.judge and self.data_key and not (self.settings.judge or self.settings.metrics):
            return Grader(**rewards.judge.model_dump())
        return self.settings.judge

    @property
    def metrics(self) -> list[str]:
        if self.settings.metrics or self.settings.judge or not self.data_key:
            return self.settings.metrics
        if self._is_raw_text(self.data_key):
            return [PERPLEXITY]
        if self._training_rewards:
            return self._training_rewards.names or [INFERENCE]
        on_answers = ["exact_match", *TEXT_METRICS]
        return on_answers if self.settings.answers else [PERPLEXITY, *on_answers]

    @property
    def rewards(self) -> list[str]:
        """The metrics that are computed by a reward function."""
        return [name for name in self.metrics if name not in (PERPLEXITY, INFERENCE, ACCURACY, *TEXT_METRICS)]

    @property
    def pattern(self) -> str | None:
        return self.settings.reward_pattern or (self._training_rewards.pattern if self._training_rewards else None)

    @property
    def needs_answers(self) -> bool:
        """Whether any score needs generated text."""
        return bool(self.data_key and (self.settings.judge or set(self.metrics) - {PERPLEXITY}))

    @property
    def metrics_needing_a_reference(self) -> list[str]:
        text_metrics = [name for name in self.metrics if name in (ACCURACY, *TEXT_METRICS)]
        return user_code.needing_an_answer(self.metrics, self.pattern) + text_metrics

    @property
    def max_new_tokens(self) -> int:
        rollouts = self._recipe.technique.compute_profile().rollouts
        return self.settings.max_new_tokens or (rollouts.max_new_tokens if rollouts else 512)

    @property
    def base(self) -> str | None:
        """The name of the model to compare with."""
        if self.settings.base == "auto":
            model = self._recipe.model
            return model.name_or_path if model.adapter or not self.is_standalone else None
        return None if self.settings.base == NO_MODEL or self.settings.answers else self.settings.base

    @property
    def needs_judge_key(self) -> bool:
        return bool(self and self.settings.judge and self.settings.judge.url)

    def named_files(self) -> NamedFiles:
        """Return the user's files that evaluation reads, apart from the data."""
        if not self:
            return {}
        settings = self.settings
        paths = {"base": settings.base if settings.base.startswith("/") else None}
        paths["benchmark_dir"] = settings.benchmark_dir
        if judge := settings.judge:
            paths |= {"judge.reward_model": judge.reward_model, "judge.rubric": None if judge.rubrics else judge.rubric}
            paths |= {f"judge.rubrics.{index}": name for index, name in enumerate(judge.rubrics)}
        files = {_EVALUATION + key: (path, "") for key, path in paths.items() if path and not path.startswith(BUILTIN)}
        metrics = {f"metrics.{index}": name for index, name in enumerate(settings.metrics)}
        return files | user_code.code_files(metrics, _EVALUATION)

    def packages(self) -> list[str]:
        harness = ["lm-eval[ifeval]>=0.4.13,<0.5"] if self and self.settings.benchmarks else []
        return user_code.reward_packages(self.metrics) + harness

    def check(self) -> None:
        """Raise ValueError if evaluation after training cannot run."""
        if not self or self.is_standalone:
            return
        if self.settings.answers:
            raise ValueError("evaluation.answers needs technique=evaluate: a training job scores its own model")
        if self.data_key == "evaluation.data" and not self.settings.data and self._recipe.data.train:
            raise ValueError(
                f"there is no data to evaluate on. Set {_EVALUATION}data, recipes.data.val or recipes.data.val_fraction"
            )

    def unused_keys(self) -> dict[str, str]:
        """Return the recipe's keys that have no effect because of what is evaluated, each with the reason."""
        if not self:
            return {"evaluation": "this job evaluates nothing"} if self.settings.at_end is not False else {}
        unused = {}
        if not (self.is_standalone and self.data_key == "data.train"):
            unused["evaluation.held_out_by"] = "it applies only where technique=evaluate scores data.train"
        if not self.is_standalone:
            return unused
        still_used = ("micro_batch_tokens", "cpu_offload")
        keys = [f"training.{name}" for name in TrainingConfig.model_fields if name not in still_used]
        keys += ["data.val_fraction", "data.weights", "evaluation.at_end"]
        unused |= dict.fromkeys(keys, "technique=evaluate trains nothing")
        return unused | {key: "it is not what is scored" for key in ("data.train", "data.val") if key != self.data_key}
