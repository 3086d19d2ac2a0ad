"""Stands in for vLLM, which needs a GPU: a plain transformers model that takes weights by name and samples."""

import sys
from functools import reduce
from importlib import import_module, metadata
from types import SimpleNamespace
from unittest import mock

import torch
from transformers import AutoModelForCausalLM


class Engine:
    """After each update it writes its weights to `record`, for a test to compare."""

    record = None

    def __init__(self, model, **_):
        self._model, self._received = AutoModelForCausalLM.from_pretrained(model), set()
        path = ("llm_engine", "model_executor", "driver_worker", "model_runner", "model")
        vars(self).update(vars(reduce(lambda inner, name: SimpleNamespace(**{name: inner}), reversed(path), self)))

    def load_weights(self, weights):
        for name, tensor in weights:
            self._model.get_parameter(name).data.copy_(tensor)
            self._received.add(name)

    def reset_prefix_cache(self):
        assert self._received == dict(self._model.named_parameters()).keys()
        self._received = set()
        torch.save(self._model.state_dict(), self.record)

    def sample(self, ids, temperature, max_tokens, stop_token_ids):
        sampling = {"do_sample": True, "temperature": temperature} if temperature else {}
        found = self._model.generate(
            torch.tensor([ids]), max_new_tokens=max_tokens, eos_token_id=stop_token_ids, **sampling
        )
        return found[0, len(ids) :].tolist()

    def generate(self, prompts, sampling_params, use_tqdm):
        options = sampling_params.temperature, sampling_params.max_tokens, sampling_params.stop_token_ids
        return [
            SimpleNamespace(
                **prompt, outputs=[SimpleNamespace(token_ids=self.sample(*prompt.values(), *options), logprobs=None)]
            )
            for prompt in prompts
        ]


def _client_of(engine, real):
    """It keeps the real client's signatures."""
    kind = mock.create_autospec(real)
    client = kind.return_value

    def update(shapes, tensors):
        tensors = list(tensors)
        assert shapes == [(name, "float32", list(tensor.shape)) for name, tensor in tensors]
        engine.load_weights(tensors)

    def generate(prompts, temperature, max_tokens, generation_kwargs, **_):
        return {"completion_ids": [engine.sample(ids, temperature, max_tokens, **generation_kwargs) for ids in prompts]}

    client.update_named_params.side_effect, client.generate.side_effect = update, generate
    client.reset_prefix_cache.side_effect = engine.reset_prefix_cache
    return kind


def declare(folder, torch_version):
    """Make a vLLM for that torch appear installed."""
    (folder / "vllm-0.33.0.dist-info").mkdir(parents=True)
    text = f"Metadata-Version: 2.1\nName: vllm\nVersion: 0.33.0\nRequires-Dist: torch=={torch_version}\n"
    (folder / "vllm-0.33.0.dist-info" / "METADATA").write_text(text)


def install(folder, model, rank):
    """A worker's hook. Colocated, TRL's own bridge runs, over the stand-in. For a server, its client is replaced."""
    bridge, client = (import_module(f"trl.generation.vllm_{name}") for name in ("generation", "client"))
    declare(folder / str(rank), metadata.version("torch").partition("+")[0])
    sys.path.append(str(folder / str(rank)))
    Engine.record = folder / f"weights-{rank}.pt"
    bridge.is_vllm_available, bridge.LLM, bridge.SamplingParams = lambda **_: True, Engine, SimpleNamespace
    client.VLLMClient = _client_of(Engine(model), client.VLLMClient)
