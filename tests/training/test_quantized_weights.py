"""QLoRA's 4-bit weights must come through FSDP's all-gather byte for byte."""

import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from launcher.api import load, plan
from launcher.support.errors import Refusal
from launcher.training.distributed import sharding
from launcher.training.distributed.mesh import Mesh
from launcher.training.model import loading
from launcher.training.model.source import ModelSource
from tests.training.architectures import save_architecture
from tests.training.harness import train

pytestmark = [pytest.mark.slow, pytest.mark.oldest_torch]
SHARDED = ["tuning=qlora", "recipes.trainer.strategy=fsdp", "recipes.training.max_steps=2"]


def copy_as_cuda_does(rank):
    """CUDA's fused copy takes 16-bit floats through float32, so that every NaN comes out as the same one."""
    copy = torch._foreach_copy_

    def rewriting_nans(targets, sources, *arguments):
        copy(targets, sources, *arguments)
        for target in targets:
            if target.dtype == torch.bfloat16:
                target.masked_fill_(target.isnan(), torch.nan)

    torch._foreach_copy_ = rewriting_nans


def flip_a_gathered_bit(victim, rank):
    send = sharding._CountedCollectives.__call__

    def flipping(self, output_tensor, input_tensor, **options):
        work = send(self, output_tensor, input_tensor, **options)
        if rank == victim:
            output_tensor.view(torch.uint8)[::97] ^= 1
        return work

    sharding._CountedCollectives.__call__ = flipping


def count_bytes_read(folder, builds_together, rank):
    def count(_path, _start, size):
        with (folder / f"read.{rank}").open("a") as file:
            file.write(f"{size}\n")

    Mesh.builds_together = builds_together
    loading._read_into_page_cache = count


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_the_ranks_read_each_weight_once_between_them_and_quantize_it_alike(tiny_job, tmp_path, name):
    """Of Mixtral's four experts, the last of three ranks has none."""
    model = save_architecture(name, tmp_path / "model")
    size = sum(each.nbytes for each in load_file(model / "model.safetensors").values())
    losses, read = {}, {}
    for together in (True, False):
        folder = tmp_path / str(together)
        folder.mkdir()
        job = [*tiny_job, *SHARDED, f"recipes.model.name_or_path={model}"]
        run = train(folder / "run", job, processes=3, fault=partial(count_bytes_read, folder, together)).succeeded()
        losses[together] = run.column("loss")
        read[together] = sum(int(line) for path in folder.glob("read.*") for line in path.read_text().split())
    assert losses[True] == losses[False]
    assert read[True] == size < read[False] / 2


def test_a_copy_that_rewrites_nans_changes_nothing(tiny_job, tmp_path):
    job = [*tiny_job, *SHARDED, "recipes.model.dtype=bfloat16"]
    exact = train(tmp_path / "exact", job, processes=2).succeeded()
    rewriting = train(tmp_path / "rewriting", job, processes=2, fault=copy_as_cuda_does).succeeded()
    assert rewriting.column("loss") == exact.column("loss")


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_changed_bytes_on_one_rank_stop_the_job_before_any_step(tiny_job, tmp_path, name):
    job = [*tiny_job, *SHARDED, f"recipes.model.name_or_path={save_architecture(name, tmp_path / 'model')}"]
    run = train(tmp_path / "run", job, processes=2, fault=partial(flip_a_gathered_bit, 1))
    assert (run.statuses, run.column("step")) == ([1, 1], [])
    assert "4-bit weights of model.layers.0 change when FSDP gathers them" in run.outputs.failure()["message"]


@pytest.mark.parametrize("reader", [plan, ModelSource])
def test_a_model_that_bitsandbytes_saved_is_refused(tiny_job, tiny_model, tmp_path, reader):
    path = shutil.copytree(tiny_model, tmp_path / "model") / "config.json"
    quantization = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    path.write_text(json.dumps(json.loads(path.read_text()) | quantization))
    with pytest.raises(Refusal, match=r"saved by bitsandbytes.*tuning=qlora"):
        reader(load([*tiny_job, f"recipes.model.name_or_path={path.parent}"]))
