"""The base class of every technique's config, and the facts that each technique states about itself."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, get_args

from launcher.recipe.schema.base import Section
from launcher.recipe.schema.techniques.judge import Judge
from launcher.recipe.schema.techniques.user_code import NamedFiles, needing_an_answer

JobKind = Literal["train", "evaluate", "script"]
# Conversations, raw text, preference pairs, or prompts for the model to answer. A script reads no data through us.
DataKind = Literal["chat", "text", "pairs", "prompts", "none"]
TEACHER_KEY = "recipes.technique.teacher"
TEACHER_PINNED_KEY = f"{TEACHER_KEY}_pinned"


@dataclass(frozen=True)
class RolloutProfile:
    """How a technique generates completions before each step."""

    group_size: int  # Completions per prompt.
    max_new_tokens: int  # In one turn.
    multi_turn: bool = False  # An episode may then grow to `data.max_length`.
    updates_per_step: int = 1
    batch_size: int | None = None  # Sequences that a rank generates at a time. None is as many as fit.
    gather: Literal["auto", "whole", "blocks"] = "auto"  # How a sharded model is gathered to generate.
    vllm: Literal["none", "colocate", "server", "auto"] = "none"  # `auto` until a launch has chosen.
    vllm_memory_share: float | None = None  # Of each GPU, for a colocated vLLM. None lets the planner choose.
    vllm_tensor_parallel: int | None = None  # None lets the planner choose.
    vllm_sleep: bool | None = None  # None lets the planner choose.
    vllm_server_gpus: int = 0  # GPUs of each node that run vLLM servers, and do not train.
    vllm_server_nodes: int = 0  # Whole nodes that do.
    max_staleness: int = 0  # With 1 and servers, generation and training overlap.

    @property
    def requires_vllm(self) -> bool:
        """Whether the job cannot run without vLLM. Under `auto` it can."""
        return self.vllm in ("colocate", "server")

    @property
    def starts_servers(self) -> bool:
        """Whether the job runs vLLM servers of its own, instead of using the one at `vllm_url`."""
        return self.vllm == "server" and bool(self.vllm_server_gpus or self.vllm_server_nodes)

    @property
    def uses_vllm_url(self) -> bool:
        """Whether the job generates on a server that the user started."""
        return self.vllm == "server" and not self.starts_servers


@dataclass(frozen=True)
class TeacherProfile:
    """A frozen model with the student's tokenizer, which runs on each micro-batch. `TEACHER_KEY` names it."""

    name_or_path: str
    revision: str | None = None  # The commit, once a launch has pinned it.
    load_in_4bit: bool = False


@dataclass(frozen=True)
class ExtraData:
    """Raw text that each step reads beside its examples. It is checked, shipped and fingerprinted as they are."""

    key: str  # Under `recipes.`.
    max_length: int  # Of the pieces that it is cut into.
    pieces_per_example: float  # In a step.


@dataclass(frozen=True)
class ComputeProfile:
    """The work that a technique adds to one forward and backward pass per example. The planner counts it."""

    sequences_per_example: int = 1
    # When the starting model runs: never, once before step 1, or in every step. With the last two it stays on the
    # device, to run beside the trained model on each micro-batch (of `extra_data`, if there is that) or in validation.
    reference: Literal["none", "precomputed", "each_step", "each_micro_batch", "validation"] = "none"
    rollouts: RolloutProfile | None = None
    extra_models: tuple[str, ...] = ()  # Other models that the job loads. The plan names them, but omits their memory.
    teacher: TeacherProfile | None = None
    extra_data: ExtraData | None = None


@dataclass(frozen=True)
class RewardProfile:
    """What scores a technique's completions. By default, evaluation after training uses the same."""

    names: list[str]  # Built-in rewards, `FILE.py:FUNCTION` or Lambda ARNs.
    pattern: str | None = None  # Of the `regex` reward.
    judge: Judge | None = None


class TechniqueConfig(Section):
    """A technique's own keys, and what the layers without torch need to know about it.

    A class that declares `name: Literal[...]` is a technique. It must state `job_kind`, `data_kind` and
    `compute_profile`, itself or through a parent, or importing it fails. `data_kind` may be a property.
    """

    job_kind: ClassVar[JobKind]
    data_kind: ClassVar[DataKind]

    if TYPE_CHECKING:  # As a field here, it would change the order of the keys in saved recipes.
        name: str

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        super().__pydantic_init_subclass__(**options)
        if cls.technique_name() is None:  # A parent of several techniques.
            return
        for fact, allowed in (("job_kind", get_args(JobKind)), ("data_kind", get_args(DataKind))):
            stated = getattr(cls, fact, None)
            if stated not in allowed and not (fact == "data_kind" and isinstance(stated, property)):
                raise TypeError(f"{cls.__name__} must set {fact} to one of {', '.join(allowed)}.")
        if cls.compute_profile is TechniqueConfig.compute_profile:
            raise TypeError(f"{cls.__name__} must define compute_profile().")

    @classmethod
    def technique_name(cls) -> str | None:
        """Return the literal value of `name`, or None for a class that is only a parent."""
        literals = get_args(cls.model_fields["name"].annotation) if "name" in cls.model_fields else ()
        return literals[0] if literals else None

    def compute_profile(self) -> ComputeProfile:
        raise NotImplementedError

    def validation_metrics(self) -> list[str]:
        """Return the names of the validation metrics. The first chooses the best step by default. `*` is any text."""
        return ["val_loss"]

    def reward_profile(self) -> RewardProfile | None:
        return None

    @property
    def rewards_needing_an_answer(self) -> list[str]:
        """The rewards that compare a completion with the record's reference answer."""
        rewards = self.reward_profile()
        return needing_an_answer(rewards.names, rewards.pattern) if rewards else []

    @property
    def needs_judge_key(self) -> bool:
        """Whether the job calls a judge at a URL, which may need an API key."""
        rewards = self.reward_profile()
        return bool(rewards and rewards.judge and rewards.judge.url)

    def named_files(self) -> NamedFiles:
        """Return the user's files that the job reads, by key: the path, and its suffix such as `:function`."""
        return {}

    def packages(self) -> list[str]:
        """Return the requirements that the job has beyond the `train` extra."""
        return []
