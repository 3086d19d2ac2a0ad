"""A job to predict and to measure, by a catalog model's shape."""

from dataclasses import dataclass, field, replace

from launcher.api import load
from launcher.planning.estimation.memory import MemoryModel
from launcher.planning.estimation.workload import job_profile
from launcher.planning.execution_plan import ExecutionPlan
from launcher.planning.model.lookup import model_catalog
from tests.planning.measuring import save_config

DPO = ("technique=dpo",)


@dataclass(frozen=True)
class Case:
    model: str
    tuning: str
    shards: int = 1
    length: int = 2048
    sequences: int = 1  # In a micro-batch.
    checkpointing: bool = True
    replicas: int = 1
    dtype: str = "bfloat16"
    offload: bool = False
    overrides: tuple = ()
    plan_fields: dict = field(default_factory=dict)
    shape: dict = field(default_factory=dict)  # Changes to the model's config.

    def __str__(self):
        strategy = "one process" if self.replicas == 1 else f"ddp {self.replicas}"
        if self.shards > 1:
            strategy = f"fsdp {self.shards}" if self.replicas == 1 else f"hsdp {self.replicas} x {self.shards}"
        words = [self.model.partition("/")[2], self.tuning, strategy, f"{self.sequences} x {self.length}"]
        flags = {"checkpointing": self.checkpointing, "float32": self.dtype == "float32", "offload": self.offload}
        words += [name for name, is_on in (flags | self.plan_fields).items() if is_on]
        if layers := self.shape.get("num_hidden_layers"):
            words.append(f"{layers} layers")
        return ", ".join(words + [override.rpartition(".")[2] for override in self.overrides])

    @property
    def ranks(self):
        return self.shards * self.replicas

    @property
    def plan(self):
        return ExecutionPlan(
            strategy="ddp" if self.shards == 1 and not self.offload else "fsdp",
            shard_size=self.shards,
            dtype=self.dtype,
            micro_batch_tokens=self.length * self.sequences,
            activation_checkpointing=self.checkpointing,
            cpu_offload=self.offload,
            logit_chunk_tokens=1024,
            **self.plan_fields,
        )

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
        model = save_config(self.config_json, folder)
        values = {"model.name_or_path": model, "data.train": "builtin:none", "data.max_length": self.length}
        overrides = [f"recipes.{key}={value}" for key, value in values.items()]
        return load([*overrides, f"tuning={self.tuning}", "recipes.training.global_batch_size=4096", *self.overrides])

    def memory_model(self, config, *, on_gpu):
        return MemoryModel(job_profile(config, None), self.plan, self.ranks, on_gpu)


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
    small(LLAMA_70B, "lora", sequences=3, plan_fields={"checkpointed_layers": 2}),
    small(LLAMA_70B, "dora", checkpointing=False),
    small("Qwen/Qwen3-8B", "full", shards=4, sequences=2),
    small(LLAMA_70B, "full", overrides=("recipes.training.optimizer=adamw_8bit",), sequences=4, checkpointing=False),
    small(LLAMA_70B, "lora", dtype="bfloat16", length=64, checkpointing=False),
    small("mistralai/Mixtral-8x7B-Instruct-v0.1", "full", {"intermediate_size": 256}, checkpointing=False),
]
_SAVED = ("recipes.tuning.modules_to_save=[embed_tokens,lm_head]",)
_ADAPTED = ("recipes.tuning.target_modules=[all-linear,embed_tokens,lm_head]",)
_LARGE_VOCABULARY = {"vocab_size": 16384, "num_hidden_layers": 2}
VOCABULARY_CASES = [
    small(LLAMA_70B, "lora", _LARGE_VOCABULARY, overrides=_SAVED),
    small(LLAMA_1B, "lora", _LARGE_VOCABULARY, overrides=_SAVED, length=64),
    small(LLAMA_70B, "lora", _LARGE_VOCABULARY, overrides=_SAVED, length=64, shards=4),
    small(LLAMA_1B, "lora", _LARGE_VOCABULARY, overrides=("recipes.tuning.modules_to_save=[lm_head]",)),
    small(LLAMA_70B, "qlora", overrides=("recipes.tuning.modules_to_save=[mlp,norm]",), checkpointing=False),
    small(LLAMA_70B, "lora", _LARGE_VOCABULARY, overrides=_ADAPTED),
    small(LLAMA_70B, "lora", _LARGE_VOCABULARY, overrides=_ADAPTED, length=64, dtype="bfloat16"),
    small(LLAMA_70B, "dora", _LARGE_VOCABULARY, overrides=_ADAPTED),
    small(LLAMA_70B, "dora", _LARGE_VOCABULARY, overrides=_ADAPTED, length=64),
]

LLAMA_3B, LLAMA_8B = "meta-llama/Llama-3.2-3B-Instruct", "meta-llama/Llama-3.1-8B-Instruct"
# For the simulated GPU. The planner's formulas were developed against these two lists.
QUICK_GPU_CASES = [
    Case(LLAMA_1B, "full", checkpointing=False),
    Case(LLAMA_1B, "full", length=4096, sequences=2, replicas=2),
    Case(LLAMA_1B, "full", shards=4, sequences=2, checkpointing=False, plan_fields={"reduce_once": True}),
    Case(LLAMA_1B, "full", shards=4, sequences=2, overrides=DPO),
    Case(LLAMA_1B, "full", shards=8, length=4096, offload=True).with_layers(4),
    Case(LLAMA_1B, "lora", sequences=4, checkpointing=False),
    Case(LLAMA_1B, "dora", shards=4, length=4096, sequences=2),
    Case(LLAMA_8B, "full", shards=8, length=4096, sequences=2),
    Case(LLAMA_8B, "qlora", shards=2, checkpointing=False),
    Case(LLAMA_70B, "full", shards=32, length=4096),
    Case("mistralai/Mixtral-8x7B-Instruct-v0.1", "lora", shards=8, length=4096).with_layers(8),
    Case("mistralai/Mixtral-8x7B-Instruct-v0.1", "qlora", length=512).with_layers(4),
    Case("openai/gpt-oss-20b", "full", shards=8, length=4096).with_layers(6),
    Case("Qwen/Qwen3.5-9B", "lora", length=1024, checkpointing=False, overrides=DPO).with_layers(4),
    Case("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "full", shards=8, length=4096).with_layers(6),
]
MORE_GPU_CASES = [
    Case(LLAMA_1B, "full", shards=2, sequences=2, checkpointing=False),
    Case(LLAMA_1B, "full", shards=4, length=1024),
    Case(LLAMA_1B, "full", overrides=("recipes.training.optimizer=adamw_8bit",)),
    Case(LLAMA_1B, "lora", sequences=2, checkpointing=False, overrides=DPO),
    Case(LLAMA_1B, "lora", length=4096, offload=True).with_layers(4),
    Case(LLAMA_1B, "dora", checkpointing=False),
    Case("Qwen/Qwen3-1.7B", "full", shards=2, length=4096, sequences=2),
    Case(LLAMA_3B, "full", sequences=2, replicas=8),
    Case(LLAMA_8B, "full", shards=8, length=1024),
    Case(LLAMA_8B, "full", shards=8, length=4096, checkpointing=False),
    Case(LLAMA_8B, "lora", length=4096, sequences=2),
    Case(LLAMA_8B, "lora", shards=8, length=4096, sequences=2),
    Case(LLAMA_8B, "qlora"),
    Case(LLAMA_70B, "qlora", shards=2, length=4096),
    Case("mistralai/Mistral-7B-Instruct-v0.1", "lora", length=8192, sequences=2).with_layers(8),
    Case("openai/gpt-oss-20b", "qlora", sequences=2),
    Case("mistralai/Mixtral-8x7B-Instruct-v0.1", "qlora", length=1024).with_layers(2),
    Case("mistralai/Mixtral-8x7B-Instruct-v0.1", "qlora", shards=2).with_layers(4),
    Case("mistralai/Mixtral-8x7B-Instruct-v0.1", "qlora", sequences=2),
    Case("google/gemma-4-31B-it", "lora", shards=8, length=4096),
    Case("google/gemma-4-31B-it", "lora", shards=8, length=8192).with_layers(24),
    Case("Qwen/Qwen3-32B", "lora", shards=8, length=1024).with_layers(24),
    Case("Qwen/Qwen3-0.6B", "lora", shards=2, length=8192, offload=True),
    Case("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "qlora", length=512).with_layers(6),
    Case("Qwen/Qwen3-32B", "full", shards=16, replicas=2, length=8192),
    Case(LLAMA_8B, "lora", shards=8, length=4096, sequences=4, overrides=("recipes.training.fp8=true",)).with_layers(8),
    Case("Qwen/Qwen3.5-27B", "lora", sequences=4, checkpointing=False).with_layers(8),
    Case("nvidia/NVIDIA-Nemotron-3-Nano-4B-BF16", "lora", sequences=4, checkpointing=False).with_layers(14),
    Case("nvidia/NVIDIA-Nemotron-3-Nano-4B-BF16", "lora", length=40960).with_layers(6),
]
# These were chosen after the formulas were written. A case that leads to a change of them moves to the list above.
HELD_OUT_GPU_CASES = [
    Case("openai/gpt-oss-120b", "qlora", length=512).with_layers(4),
    Case("google/gemma-4-31B-it", "qlora", shards=2).with_layers(18),
    Case("Qwen/Qwen2.5-3B-Instruct", "full", length=4096, replicas=4),
    Case(LLAMA_3B, "lora", shards=4, replicas=2, length=1024, sequences=2, checkpointing=False),
    Case("Qwen/Qwen3-4B", "full", shards=8, sequences=2, overrides=DPO),
    Case("Qwen/Qwen2.5-7B-Instruct", "full", shards=8, sequences=2),
    Case("mistralai/Mistral-7B-Instruct-v0.3", "dora", replicas=2),
    Case("tiiuae/falcon-7b", "lora", sequences=2),
    Case(LLAMA_8B, "lora", sequences=2, plan_fields={"checkpointed_layers": 12}),
    Case("Qwen/Qwen3-14B", "qlora", length=4096),
    Case("openai/gpt-oss-20b", "lora", shards=8, length=4096),
    Case(LLAMA_70B, "lora", shards=8, sequences=2),
]


def long_case(model, tuning, length, layers, *, tiled=True, offloaded=True, degree=1, fields=(), **settings):
    options = {"tiled_mlp": tiled, "activation_offload": offloaded, "context_parallel": degree, **dict(fields)}
    options = {name: value for name, value in options.items() if value and (name, value) != ("context_parallel", 1)}
    return Case(model, tuning, length=length, plan_fields=options, **settings).with_layers(layers)


# The formulas for long examples were developed against these, of which the first runs by default.
LONG_GPU_CASES = [
    long_case(LLAMA_8B, "full", 2**21, 3, degree=8, shards=8),
    long_case(LLAMA_8B, "qlora", 400_000, 4),
    long_case(LLAMA_8B, "lora", 2**17, 3, degree=2, shards=2, overrides=DPO),
    long_case(LLAMA_8B, "lora", 2**17, 4, tiled=False),
    long_case(LLAMA_8B, "lora", 2**16, 4, offloaded=False, checkpointing=False),
    long_case(LLAMA_8B, "full", 2**17, 5, offloaded=False, degree=2, shards=8, fields={"checkpointed_layers": 3}),
    long_case("Qwen/Qwen3-32B", "full", 2**17, 4, tiled=False, offloaded=False, degree=4, shards=32),
    long_case("Qwen/Qwen2.5-7B-Instruct", "lora", 2**20, 3, degree=8, shards=8),
    long_case("Qwen/Qwen3.5-9B", "lora", 2**17, 4),
    long_case("openai/gpt-oss-20b", "lora", 2**17, 4),
    long_case("mistralai/Mixtral-8x7B-Instruct-v0.1", "full", 2**18, 3, degree=4, shards=8),
    long_case("google/gemma-4-31B-it", "lora", 2**17, 6, degree=4, shards=8),
    long_case("tiiuae/falcon-7b", "lora", 2**17, 3, offloaded=False),
]
HELD_OUT_LONG_GPU_CASES = [
    long_case("mistralai/Mistral-7B-Instruct-v0.1", "dora", 200_001, 3, degree=2, replicas=2),
    long_case("Qwen/Qwen3-8B", "full", 100_000, 3, degree=16, shards=8, replicas=2, overrides=DPO),
    long_case("openai/gpt-oss-20b", "qlora", 300_000, 4, offloaded=False, degree=4, shards=4),
    long_case(LLAMA_3B, "full", 2**18, 3, shards=4, offload=True),
]
