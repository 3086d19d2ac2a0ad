"""A job to predict and to trace, by a catalog model's shape."""

from dataclasses import dataclass, field, replace

from launcher.api import load
from launcher.planning.choices import task_of
from launcher.planning.memory import Choices, Footprint
from launcher.planning.models import model_catalog
from tests.planning.tracing import allocated_peak, examples_of, save_config, traced_peaks


@dataclass(frozen=True)
class Case:
    model: str
    tuning: str
    shards: int = 1
    length: int = 2048
    sequences: int = 1
    checkpointing: bool = True
    replicas: int = 1
    dtype: str = "bfloat16"
    overrides: tuple = ()
    more_choices: dict = field(default_factory=dict)
    shape: dict = field(default_factory=dict)  # Changes to the model's config.

    def __str__(self):
        strategy = "ddp" if self.shards == 1 else f"{'fsdp' if self.replicas == 1 else 'hsdp'} {self.shards}"
        words = [self.model.partition("/")[2], self.tuning, strategy, f"{self.sequences} x {self.length}"]
        words += ["checkpointing"] * self.checkpointing + ["float32"] * (self.dtype == "float32") + [*self.more_choices]
        return ", ".join(words + [override.rpartition(".")[2] for override in self.overrides])

    @property
    def ranks(self):
        return self.shards * self.replicas

    @property
    def choices(self):
        strategy = "ddp" if self.shards == 1 else "fsdp"
        tokens = self.length * self.sequences
        return Choices(strategy, self.shards, self.dtype, tokens, self.checkpointing, False, 1024, **self.more_choices)

    @property
    def settings(self):
        return {
            key: value for key, value in model_catalog()[self.model].items() if key != "tower_parameters"
        } | self.shape

    def with_layers(self, count):
        settings, changes = self.settings, {"num_hidden_layers": count}
        if pattern := settings.get("hybrid_override_pattern"):
            changes["hybrid_override_pattern"] = (pattern * count)[:count]
        if crossing := settings.get("cross_attention_layers"):
            changes["cross_attention_layers"] = [index for index in crossing if index < count]
        return replace(self, shape=self.shape | changes)

    @property
    def config_json(self):
        settings = self.settings
        return {"model_type": "mllama", "text_config": settings} if "cross_attention_layers" in settings else settings

    def config(self, folder):
        model = save_config(self.config_json, folder / f"layers-{self.settings['num_hidden_layers']}")
        values = {"model.name_or_path": model, "data.train": "builtin:none", "data.max_length": self.length}
        overrides = [f"recipes.{key}={value}" for key, value in values.items()]
        return load([*overrides, f"tuning={self.tuning}", "recipes.training.global_batch_size=4096", *self.overrides])

    def predicted(self, folder):
        """For the CPU's attention kernel, which is the one that a trace here meets."""
        return sum(Footprint(task_of(self.config(folder), None), self.choices, self.ranks, on_gpu=False).peak())

    def _job(self, folder):
        return self.config(folder), self.choices, self.ranks, examples_of(self.length * self.sequences, self.length)

    def traced(self, folder):
        return traced_peaks(*self._job(folder))

    def allocated(self, folder):
        return allocated_peak(*self._job(folder))

    def extrapolated(self, folder, few, more):
        """The peak at full depth, from traces at two small ones. Each phase has its own line, as the peak can move."""

        def phases(count):
            peaks = self.with_layers(count).traced(folder)
            blocks = [peaks.pop(index) for index in sorted(key for key in peaks if isinstance(key, int))]
            reach = max(2, more - few)  # The ends differ from the rest: nothing is prefetched, or nothing scattered.
            return [*(peaks[name] for name in sorted(peaks)), *blocks[:reach], *blocks[-reach:]]

        steps = (self.settings["num_hidden_layers"] - few) / (more - few)
        return max(low + (high - low) * steps for low, high in zip(phases(few), phases(more), strict=True))


LLAMA_1B, LLAMA_70B = "meta-llama/Llama-3.2-1B-Instruct", "meta-llama/Llama-3.3-70B-Instruct"
SMALL = {
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 2048,
}


def small(model, tuning, shape=(), **settings):
    return Case(model, tuning, **{"length": 256, "dtype": "float32", "shape": SMALL | dict(shape), **settings})


SMALL_CASES = [
    small(LLAMA_70B, "full", checkpointing=False),
    small(LLAMA_1B, "full", sequences=4),
    small(LLAMA_70B, "lora", sequences=3, checkpointing=False),
    small(LLAMA_70B, "qlora", sequences=4, checkpointing=False),
    small(LLAMA_70B, "lora", sequences=3, more_choices={"checkpointed_layers": 2}),
    small(LLAMA_70B, "dora", checkpointing=False),
    small("Qwen/Qwen3-8B", "full", shards=4, sequences=2),
    small(LLAMA_70B, "full", overrides=("recipes.training.optimizer=adamw_8bit",), sequences=4, checkpointing=False),
    small(LLAMA_70B, "lora", dtype="bfloat16", length=64, checkpointing=False),
    small("mistralai/Mixtral-8x7B-Instruct-v0.1", "full", {"intermediate_size": 256}, checkpointing=False),
]
