"""`recipes.technique` for reinforcement learning: GRPO, with three sources of reward."""

from dataclasses import replace
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from launcher.recipe.schema.base import BUILTIN, RUNTIME_ONLY, Auto, as_list
from launcher.recipe.schema.techniques import user_code
from launcher.recipe.schema.techniques.base import ComputeProfile, RewardProfile
from launcher.recipe.schema.techniques.judge import Judge
from launcher.recipe.schema.techniques.rollouts import RolloutConfig
from launcher.recipe.schema.techniques.user_code import CALCULATOR, TRL, Code, NamedFiles, Pattern, RewardName

_PREFIX = "recipes.technique."
VLLM_KEY = f"{_PREFIX}vllm"
VLLM_CHOICE_KEY = f"{_PREFIX}vllm_choice"
BEGAN_UNCORRECTED_KEY = f"{_PREFIX}began_uncorrected"
DEFAULT_TOOL_CONCURRENCY = 128
ImportanceCorrection = Literal["none", "token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]


class GrpoConfig(RolloutConfig):
    """The keys that the GRPO techniques share."""

    job_kind = "train"
    data_kind = "prompts"
    multi_turn: ClassVar[bool] = False

    rewards: Annotated[list[RewardName] | None, BeforeValidator(as_list)] = None
    """The reward functions: gsm8k, last_number, exact_match, regex, math, think_format, `FILE.py:FUNCTION` or a
    Lambda ARN. By default gsm8k, unless a judge or an environment gives the reward."""
    reward_weights: Annotated[list[float] | None, BeforeValidator(as_list)] = None
    """One weight for each of `rewards`; by default all 1."""
    reward_pattern: Pattern | None = None
    """What the `regex` reward looks for. If it has a group, that group must also equal the answer."""
    timeout_seconds: Annotated[float, RUNTIME_ONLY] = Field(default=60.0, gt=0, le=86400)
    """How long one call of a reward or a tool may take."""
    group_size: int = Field(default=8, ge=2, le=1024)
    """Completions sampled per prompt and compared with each other (`num_generations` in TRL)."""
    loss: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    """How the loss is averaged: over the step's tokens, per completion and then over the step, or by a fixed length."""
    scale_rewards: bool | Auto = "auto"
    """Divide advantages by the group's standard deviation. `auto` does, except for `dr_grpo`."""
    beta: float = Field(default=0.0, ge=0)
    """Weight of the KL penalty against the reference model, which is the starting one."""
    updates_per_step: PositiveInt = 1
    """Optimizer updates made from each step's completions (`num_iterations` in TRL)."""
    clip_low: float = Field(default=0.2, ge=0, lt=1)
    """The lower PPO clipping epsilon of the probability ratio. It matters from a step's second update on."""
    clip_high: float = Field(default=0.2, ge=0)
    """The upper PPO clipping epsilon of the probability ratio. It matters from a step's second update on."""
    max_staleness: int = Field(default=0, ge=0, le=1)
    """With 1, the next step's completions are sampled before this step's update, and scored while this step trains."""
    importance_correction: ImportanceCorrection | Auto = "auto"
    """How the loss is weighted by the ratio of the trainer's probability to the sampler's: per token or per sequence,
    and truncated or masked above `importance_cap`. `auto` corrects only with vLLM or `max_staleness=1`."""
    importance_cap: float = Field(default=3.0, gt=1)
    """The largest importance weight (`vllm_importance_sampling_clip_max` in TRL)."""
    began_uncorrected: Annotated[bool, RUNTIME_ONLY] = False
    """Filled in for a run that began in a release without `importance_correction`. It makes `auto` mean `none`."""
    saved_groups: Annotated[NonNegativeInt, RUNTIME_ONLY] = 2
    """Groups per step that are written to `completions/` for you to read."""

    @model_validator(mode="after")
    def _check_rewards(self) -> Self:
        names = self.reward_names
        if not (names or self.has_own_reward):
            raise ValueError("rewards is empty. Name one, as in recipes.technique.rewards=[gsm8k]")
        if self.reward_weights is not None and len(self.reward_weights) != len(names):
            raise ValueError(f"reward_weights has {len(self.reward_weights)} value(s) for {len(names)} reward(s)")
        if "regex" in names and not self.reward_pattern:
            raise ValueError("the regex reward needs recipes.technique.reward_pattern")
        return self

    def compute_profile(self) -> ComputeProfile:
        rollouts = replace(
            self.rollout_profile(self.group_size),
            multi_turn=self.multi_turn,
            updates_per_step=self.updates_per_step,
            max_staleness=self.max_staleness,
        )
        return ComputeProfile(reference="each_step" if self.beta else "none", rollouts=rollouts)

    def resolved_importance_correction(self, *, uses_vllm: bool) -> ImportanceCorrection:
        if self.importance_correction != "auto":
            return self.importance_correction
        if self.began_uncorrected:
            return "none"
        # A lag, or vLLM's probabilities after top_p and top_k, shift every token's ratio. Their product would vanish.
        if self.max_staleness or (uses_vllm and (self.top_p < 1 or self.top_k)):
            return "token_truncate"
        return "sequence_mask" if uses_vllm else "none"  # TRL's default.

    @property
    def has_own_reward(self) -> bool:
        """Whether something other than `rewards` scores the completions."""
        return False

    @property
    def reward_names(self) -> list[str]:
        if self.rewards is not None:
            return self.rewards
        return [] if self.has_own_reward else ["gsm8k"]

    def reward_profile(self) -> RewardProfile:
        return RewardProfile(self.reward_names, self.reward_pattern)

    def validation_metrics(self) -> list[str]:
        names = ["reward", "rewards/*", "reward_failures", "left_out", "completion_tokens", "truncated"]
        if self.multi_turn:
            names += ["turns", "tool_calls", "tool_errors"]
        return [f"val_{name}" for name in names]

    def named_files(self) -> NamedFiles:
        return user_code.code_files({f"rewards.{i}": name for i, name in enumerate(self.rewards or ())}, _PREFIX)

    def packages(self) -> list[str]:
        return list(dict.fromkeys([*super().packages(), *user_code.reward_packages(self.reward_names)]))

    def unused_keys(self) -> dict[str, str]:
        unused: dict[str, str] = {}
        if self.updates_per_step == 1:
            unused |= dict.fromkeys(("clip_low", "clip_high"), "with updates_per_step=1 no probability has moved yet")
        if self.resolved_importance_correction(uses_vllm=self.vllm != "none") == "none":
            unused["importance_cap"] = "there is no importance correction"
        if "regex" not in self.reward_names:
            unused["reward_pattern"] = "regex is not among the rewards"
        return unused | self._unused_vllm_keys()


class RlvrConfig(GrpoConfig):
    """The keys of `technique=rlvr`."""

    name: Literal["rlvr"]
    """Reinforcement learning (GRPO) with verifiable rewards, which a program computes. `grpo` is another name."""


class RlaifConfig(GrpoConfig):
    """The keys of `technique=rlaif`."""

    name: Literal["rlaif"]
    """Reinforcement learning (GRPO) from AI feedback, with an LLM judge or a reward model."""
    judge: Judge = Field(default={}, validate_default=True)

    def compute_profile(self) -> ComputeProfile:
        reward_models = (self.judge.reward_model,) if self.judge.reward_model else ()
        return replace(super().compute_profile(), extra_models=reward_models)

    @property
    def has_own_reward(self) -> bool:
        return True

    def reward_profile(self) -> RewardProfile:
        return replace(super().reward_profile(), judge=self.judge)

    def named_files(self) -> NamedFiles:
        key = "reward_model" if self.judge.reward_model else "rubric"
        path = self.judge.reward_model or self.judge.rubric
        return super().named_files() | ({} if path.startswith(BUILTIN) else {f"{_PREFIX}judge.{key}": (path, "")})


class MtrlConfig(GrpoConfig):
    """The keys of `technique=mtrl`."""

    multi_turn = True

    name: Literal["mtrl"]
    """Multi-turn reinforcement learning (GRPO), with tool calls or an environment."""
    tools: Annotated[list[Code] | None, BeforeValidator(as_list)] = None
    """Functions that the model may call, each `FILE.py:FUNCTION`. With no environment, by default the calculator."""
    environment: Code | None = None
    """`FILE.py:CLASS`, instantiated per episode. Its public methods are tools, except `reset` and `get_reward`."""
    max_turns: int = Field(default=8, ge=1, le=400)
    """The maximum number of assistant turns per episode."""
    max_tool_characters: PositiveInt = 4000
    """A longer tool result is truncated, with a note to the model."""
    tool_concurrency: Annotated[Annotated[int, Field(ge=1, le=1024)] | Auto, RUNTIME_ONLY] = "auto"
    """The most episodes whose tools a rank runs at the same time, each in a process of its own. `auto` is 128, or 1
    if the tools may keep state in module variables or files."""

    @property
    def has_own_reward(self) -> bool:
        return self.environment is not None

    @property
    def tool_names(self) -> list[str]:
        if self.tools is not None:
            return self.tools
        return [] if self.environment else [CALCULATOR]

    @model_validator(mode="after")
    def _check_tools(self) -> Self:
        if not (self.tool_names or self.environment):
            raise ValueError("mtrl needs recipes.technique.tools or .environment; without them, use technique=rlvr")
        return self

    def named_files(self) -> NamedFiles:
        tools = {f"tools.{index}": name for index, name in enumerate(self.tools or ())}
        return super().named_files() | user_code.code_files(tools | {"environment": self.environment or ""}, _PREFIX)

    def packages(self) -> list[str]:
        return super().packages() or [TRL]  # TRL parses each model family's tool calls.
