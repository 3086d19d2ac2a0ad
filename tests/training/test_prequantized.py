"""LoRA on AWQ and GPTQ checkpoints. The awq extra's pins fight the rest, so `make test-awq` has its own environment."""

import json
from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import load_file, save_file

from launcher.data.prepare import prepare
from launcher.recipe.compose import load
from launcher.runs.folder import RunFolder
from launcher.support.errors import Refusal
from tests.support.tiny import save_tiny_model
from tests.training.harness import Trained
from tests.training.plain import load_plain, our_model, plain_loss

GROUP, ZERO = 32, 8
SETTINGS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False},
}


def pack(values, order=range(8)):
    """Eight 4-bit values of the last dimension into each int32."""
    values = values.long().reshape(*values.shape[:-1], -1, 8)
    return sum(values[..., source] << 4 * place for place, source in enumerate(order)).to(torch.int32)


def quantize(folder, method):
    """Rewrite the model in `folder` in 4 bits. Returns the plain model with the same, rounded, weights."""
    weights, plain = load_file(folder / "model.safetensors"), load_plain(folder)
    for name in [name.removesuffix(".weight") for name in weights if name.endswith("_proj.weight")]:
        groups = weights.pop(f"{name}.weight").T.unflatten(0, (-1, GROUP))
        scales = (groups.abs().amax(dim=1, keepdim=True) / 7).half()
        levels = (groups / scales).round()
        plain.get_submodule(name).weight.data = (levels * scales).flatten(0, 1).T
        levels, zeros = levels.flatten(0, 1) + ZERO, torch.full(scales[:, 0].shape, ZERO)
        if method == "awq":
            order = (0, 2, 4, 6, 1, 3, 5, 7)
            stored = {"qweight": pack(levels, order), "qzeros": pack(zeros, order)}
        else:
            stored = {
                "qweight": pack(levels.T).T,
                "qzeros": pack(zeros - 1),
                "g_idx": torch.arange(len(levels)).int() // GROUP,
            }
        weights |= {f"{name}.{key}": value.contiguous() for key, value in (stored | {"scales": scales[:, 0]}).items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": SETTINGS[method]}
    (folder / "config.json").write_text(json.dumps(config))
    return plain


@pytest.mark.full
@pytest.mark.skipif(find_spec("gptqmodel") is None, reason="needs the awq extra: make test-awq")
@pytest.mark.parametrize("method", SETTINGS)
def test_lora_trains_and_the_true_parameter_count_is_reported(tiny_job, tmp_path, cli, method):
    folder = save_tiny_model(tmp_path / "model", hidden_size=64, intermediate_size=128)
    plain = quantize(folder, method)
    job = [*tiny_job, f"recipes.model.name_or_path={folder}", "recipes.training.global_batch_size=28"]
    job.append("recipes.training.max_steps=3")
    # Not forked: gptqmodel starts a thread when it is imported.
    result = cli(*job, "recipes.run.name=run", f"recipes.trainer.devices={2 if method == 'awq' else 1}")
    assert result.status == 0, result.out + result.err
    run = Trained(RunFolder(tmp_path / "results" / "run"), [0])
    assert run.column("loss")[0] == pytest.approx(plain_loss(plain, prepare(load(job)).train).item(), abs=0.02)
    assert run.column("loss")[-1] < run.column("loss")[0] - 0.5
    assert f"{plain.num_parameters():,} parameters" in result.out
    assert len(load_file(run.outputs.model_dir / "adapter_model.safetensors")) == 2 * 7 * 2


def test_other_tunings_are_refused(tiny_job, tmp_path):
    quantize(save_tiny_model(tmp_path), "awq")
    with pytest.raises(Refusal, match="tuning=lora only"):
        our_model(load([*tiny_job, f"recipes.model.name_or_path={tmp_path}", "tuning=full"]))
