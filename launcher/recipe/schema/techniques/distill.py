"""`recipes.technique` for knowledge distillation."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from launcher.recipe.schema.base import RUNTIME_ONLY
from launcher.recipe.schema.model import PinnedRevision, check_name_or_path, is_hub_model
from launcher.recipe.schema.techniques.base import ComputeProfile, DataKind, TeacherProfile
from launcher.recipe.schema.techniques.rollouts import RolloutConfig

Divergence = Literal["forward_kl", "reverse_kl", "jsd"]


class DistillConfig(RolloutConfig):
    """The keys of `technique=distill`."""

    job_kind = "train"

    name: Literal["distill"]
    """Knowledge distillation: the model learns a frozen teacher's next-token distribution."""
    teacher: Annotated[str, Field(min_length=1), AfterValidator(check_name_or_path)]
    """A Hub id, a model's folder, its `s3://` location, or a run. It must have the student's tokenizer."""
    teacher_revision: str | None = Field(default=None, min_length=1)
    """The teacher's branch, tag or commit on the Hub, by default `main`."""
    teacher_pinned: Annotated[PinnedRevision | None, RUNTIME_ONLY] = None
    """Filled in at the first launch: the teacher's commit, which every later start loads."""
    teacher_load_in_4bit: bool = False
    """Keep the teacher's blocks in NF4, as QLoRA does. They then take about a quarter of the memory."""
    divergence: Divergence = "forward_kl"
    """KL(teacher || student), KL(student || teacher), or the generalized Jensen-Shannon divergence."""
    jsd_beta: float = Field(default=0.5, gt=0, lt=1)
    """The teacher's share of the Jensen-Shannon mixture (`beta` in TRL)."""
    temperature: float = Field(default=1.0, gt=0)
    """Divides both models' logits in the divergence. On policy, it is the sampling temperature too."""
    cross_entropy_weight: float = Field(default=0.0, ge=0)
    """Weight of an added SFT loss on the data's own labels."""
    on_policy: bool = False
    """Train on completions that the student samples for the data's prompts, instead of on the data's answers."""
    group_size: int = Field(default=1, ge=1, le=1024)
    """Completions sampled per prompt."""

    @property
    def data_kind(self) -> DataKind:  # type: ignore[override]
        return "prompts" if self.on_policy else "chat"

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        if self.on_policy and self.cross_entropy_weight:
            raise ValueError(
                "with on_policy=true the labels are the student's own samples: remove cross_entropy_weight"
            )
        return self

    def compute_profile(self) -> ComputeProfile:
        revision = self.teacher_revision
        pinned = self.teacher_pinned
        if pinned and (pinned.model, pinned.requested) == (self.teacher, revision):  # Or the recipe was changed since.
            revision = pinned.commit
        return ComputeProfile(
            rollouts=self.rollout_profile(self.group_size) if self.on_policy else None,
            teacher=TeacherProfile(self.teacher, revision, self.teacher_load_in_4bit),
        )

    def validation_metrics(self) -> list[str]:
        return [
            "val_loss",
            "val_kl",
            *(["val_completion_tokens", "val_truncated"] if self.on_policy else ["val_sft_loss"]),
        ]

    def unused_keys(self) -> dict[str, str]:
        unused = {} if self.divergence == "jsd" else {"jsd_beta": "divergence is not jsd"}
        if not is_hub_model(self.teacher):
            unused["teacher_revision"] = "the teacher is not on the Hub"
        if self.on_policy:
            return unused | self._unused_vllm_keys()
        sampling = [key for key in (*RolloutConfig.model_fields, "group_size") if key != "temperature"]
        return unused | dict.fromkeys(sampling, "on_policy is false")
