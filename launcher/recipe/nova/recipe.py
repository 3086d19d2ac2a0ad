"""What a Nova recipe's keys tell about its job."""

from dataclasses import dataclass
from typing import Any, Literal

from launcher.recipe.keys import flatten, get_key

Technique = Literal["sft", "dpo", "pretrain", "ppo", "rft", "distill", "evaluate", "mtrl"]
PPO_ROLES = ("ppo_reward", "ppo_critic", "ppo_anchor", "ppo_actor_generation", "ppo_actor_train")
_TELLING_KEYS: dict[str, Technique] = {
    "ppo_actor_train": "ppo",
    "evaluation": "evaluate",
    "training_config.distillation_data": "distill",
    "training_config.rollout": "rft",
    "training_config.model.dpo_cfg": "dpo",
    "training_config.dpo_cfg": "dpo",
}


@dataclass(frozen=True)
class NovaRecipe:
    tree: dict[str, Any]

    def __getitem__(self, key: str) -> Any:
        return get_key(self.tree, key)

    @property
    def model(self) -> str:
        return str(self["model.model_name"] or self["run.model_type"])

    @property
    def generation(self) -> int:
        return 2 if "nova-2" in self.model or self.model.endswith("-v2") else 1

    @property
    def may_be_either(self) -> bool:
        """Nova 1.0's pretraining differs from its full SFT only in having no `peft` key."""
        return self._told() is None and self.generation == 1 and self["training_config.model.peft"] is None

    def _told(self) -> Technique | None:
        if self["run.model_type"] == "mtrl":
            return "mtrl"
        if self["training_config.task_type"] == "cpt":
            return "pretrain"
        return next((technique for key, technique in _TELLING_KEYS.items() if self[key] is not None), None)

    @property
    def technique(self) -> Technique:
        return self._told() or ("pretrain" if self.may_be_either else "sft")

    @property
    def tuning(self) -> str:
        if self.technique in ("evaluate", "distill"):
            return "none"
        schemes = [value for key, value in flatten(self.tree).items() if key.endswith("peft_scheme")]
        return "lora" if "lora" in schemes or self["model.lora_rank"] else "full"

    @property
    def nodes(self) -> int:
        if self.technique == "ppo":
            return sum(self._count(f"{role}.trainer.num_nodes") for role in PPO_ROLES)
        return self._count("run.replicas")

    def _count(self, key: str) -> int:
        """A listing reads recipes whose references are still to be resolved."""
        value = self[key]
        value = self[value.strip("${}").removeprefix("recipes.")] if isinstance(value, str) else value
        return value if isinstance(value, int) else 1
