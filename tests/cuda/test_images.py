"""Jobs with pictures on the simulated GPU, and the planner against their memory with towers of real size.

Gemma 4's tower selects its outputs by a mask on the device, which a GPU that computes nothing cannot do.
"""

import json

import pytest
import torch
from torch.nn.functional import linear
from transformers import AutoConfig

from launcher.data.examples import DataProfile
from launcher.data.prepare import prepare
from launcher.planning.estimation.memory import MemoryModel
from launcher.planning.estimation.workload import job_profile
from launcher.planning.execution_plan import ExecutionPlan
from launcher.recipe.compose import load
from launcher.training.optimizer import build_optimizer
from tests.cuda.harness import SimulatedGPUs
from tests.cuda.support import PARALLELISM, assert_trained_on_cuda, grid
from tests.cuda.test_jobs import without_cudnn
from tests.planning.measuring import WithoutFiles, _fake_mesh
from tests.support.helpers import write_jsonl
from tests.support.images import image_chats, save_processor
from tests.training.plain import runner_for
from tests.training.vision_models import mixed_chats, save_vision_model

pytestmark = [pytest.mark.cuda, pytest.mark.slow]
_TEXT = {"num_hidden_layers": 4, "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128}
_TEXT |= {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 49280, "pad_token_id": 0}
# The published towers and processors, on a text model of four layers.
REAL_TOWERS = {
    "idefics3": (
        {"text_config": _TEXT | {"model_type": "llama"}, "scale_factor": 4},
        {"hidden_size": 768, "num_attention_heads": 12, "image_size": 512, "patch_size": 16},
        {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}},
    ),
    "qwen3_5": (
        {"text_config": _TEXT | {"layer_types": ["full_attention"] * 3 + ["linear_attention"]}},
        {"out_hidden_size": 2048},
        {"patch_size": 16, "size": {"shortest_edge": 65536, "longest_edge": 2**24}},
    ),
    "mllama": (
        {"text_config": _TEXT | {"cross_attention_layers": [1, 2]}},
        {"image_size": 560},
        {"size": {"height": 560, "width": 560}},
    ),
}


@pytest.mark.parametrize(
    ("name", "parallelism", "tuning", "train_vision"),
    grid(
        [("idefics3", "fsdp", "lora", "projector")],
        [
            ("idefics3", "single", "qlora", "none"),
            ("qwen3_5", "ddp", "full", "all"),
            ("qwen3_5", "offload", "lora", "none"),
            ("mllama", "hsdp", "full", "projector"),
            ("mllama", "single", "lora", "all"),
        ],
    ),
)
def test_a_job_with_pictures(cuda_job, tmp_path, name, parallelism, tuning, train_vision):
    count, settings = PARALLELISM[parallelism]
    overrides = [
        *cuda_job,
        *settings,
        f"tuning={tuning}",
        f"recipes.tuning.train_vision={train_vision}",
        f"recipes.model.name_or_path={save_vision_model(name, tmp_path / 'model')}",
        f"recipes.data.train={write_jsonl(tmp_path / 'chats.jsonl', mixed_chats(tmp_path))}",
        "recipes.data.val_fraction=0",
    ]
    run = SimulatedGPUs(tmp_path, count=count).train(tmp_path / "run", overrides, without_cudnn)
    assert_trained_on_cuda(run)
    step = run.traces[0].steps[2]
    if name == "idefics3":  # Reading the cached features waits for no GPU.
        assert step.syncs <= 2 + len(step.micro_batches)


def _save_config(name, folder):
    settings, vision, processor = REAL_TOWERS[name]
    ids = save_processor(folder, name, **processor)
    del ids["vocab_size"]
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": 64}))
    AutoConfig.for_model(name, vision_config=dict(vision), **settings, **ids).save_pretrained(folder)
    return folder


def _peak(config, plan):
    without_cudnn(0)
    # Without cuDNN, Qwen's convolution takes a thousand kernels for each patch. It is a matrix product.
    torch.nn.Conv3d.forward = lambda layer, patches: linear(patches.flatten(1), layer.weight.flatten(1), layer.bias)
    with _fake_mesh(plan, plan.shard_size) as mesh:
        runner = runner_for(config, plan, mesh, WithoutFiles(config, with_images=True))
        optimizer = build_optimizer(runner.model.trainable_parameters(), config.recipes.training, mesh)
        runner.probe_memory(prepare(config).train, config.recipes.training.global_batch_size)
        assert optimizer.parameters
    return torch.cuda.max_memory_allocated()


@pytest.mark.full
@pytest.mark.parametrize(
    ("tuning", "train_vision", "checkpointing", "shards"),
    [("lora", "none", False, 1), ("lora", "projector", True, 1), ("lora", "all", False, 1), ("full", "all", True, 2)],
)
@pytest.mark.parametrize("name", REAL_TOWERS)
def test_the_planner_covers_the_memory_of_pictures(tmp_path, name, tuning, train_vision, checkpointing, shards):
    records = image_chats(tmp_path, 4 * shards, sizes=[(1024, 768)])[::2]
    config = load(
        [
            f"recipes.model.name_or_path={_save_config(name, tmp_path / 'model')}",
            f"recipes.data.train={write_jsonl(tmp_path / 'chats.jsonl', records)}",
            "recipes.data.val_fraction=0",
            f"tuning={tuning}",
            f"recipes.tuning.train_vision={train_vision}",
        ]
    )
    data = DataProfile.of(prepare(config).train)
    tokens = (2 if name == "mllama" else 4) * data.longest
    plan = ExecutionPlan("fsdp" if shards > 1 else "ddp", shards, "bfloat16", tokens, checkpointing, False, 1024)
    measured = SimulatedGPUs(tmp_path).call(_peak, config, plan)
    predicted = sum(MemoryModel(job_profile(config, data), plan, shards, on_gpu=True).peak())
    # It allows for twice the average number of pictures in a micro-batch, if they are a small share of the tokens.
    assert 0.95 < predicted / measured < (2 if name == "mllama" else 1.25)
