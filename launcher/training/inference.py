"""`python -m launcher.training.inference RUN MODEL SOCKET`: load a run's model, and answer `chat` and `predict`."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from transformers.utils.logging import disable_progress_bar

from launcher.data.files.limits import BadRecord
from launcher.data.model.config import context_window
from launcher.planning.model.architectures import architecture_of
from launcher.recipe.schema.optimizations import Optimization
from launcher.runs.folder import RunFolder
from launcher.runs.inference import Answer, ModelInput, Sampling, receive_message, send_message
from launcher.support.errors import Refusal, wants_traceback
from launcher.support.logs import log_to, redact, warn_once
from launcher.training.generation.check import checked
from launcher.training.generation.decoding import Decoder
from launcher.training.generation.episodes import derive_seed
from launcher.training.generation.generator import GenerationRequest, SamplingParams
from launcher.training.generation.weights import prepacked_weights
from launcher.training.model.attention import PACKED_ATTENTION
from launcher.training.model.llama4 import take_over_temperature
from launcher.training.model.optimizations import compiled_only_if, usable
from launcher.training.model.recurrent.layers import RecurrentLayers
from launcher.training.model_runner import is_out_of_memory, release_cached_memory
from launcher.training.outputs.inputs import require_same_base
from launcher.training.outputs.sample import EncodedPrompt, ExportedModel
from launcher.training.rollouts.rollout_runner import with_think_tags

logger = logging.getLogger("launcher.training.inference")


class AnsweringModel:
    """A saved adapter or full model, decoded as in an evaluation: the model's own sampling defaults do not apply."""

    def __init__(self, run: RunFolder, folder: Path) -> None:
        config = run.config()
        if config.recipes.tuning.uses_adapters:
            require_same_base(config, run.outputs(), with_tokenizer=False)
        torch.backends.cuda.enable_cudnn_sdp(False)  # It would build a graph for each length of transformers' cache.
        model = ExportedModel(config, folder, with_images=run.outputs().has_images())
        self._model = model
        network = model.network.eval()
        training = config.recipes.training
        self._optimizations = usable(set(Optimization) - set(map(Optimization, training.disabled_optimizations)))
        self._decoder = Decoder(
            network,
            network.device,
            model.stop_ids,
            batch_size=1,
            chunked_prefill=False,
            image_encoder=model.image_encoder,
        )
        if (
            training.share_prefixes
            and {Optimization.SHARED_PREFIXES, Optimization.VARLEN_ATTENTION} <= self._optimizations
        ):
            self._use_own_cache(network)
        self._settings = config.recipes.model
        self._tokenizer = model.tokenizer
        text_config = network.config.get_text_config()
        positions = getattr(text_config, "max_position_embeddings", None)  # Linear RoPE scaling does not raise this.
        self._context_length = context_window(text_config.to_dict()) or positions or sys.maxsize

    def _use_own_cache(self, network: Any) -> None:
        """Give the model our attention and recurrent layers, if it can have them. Its other modules stay plain."""
        config = network.config.get_text_config()
        architecture = architecture_of(config.to_dict())
        recurrent = RecurrentLayers.find(network, network.dtype, wants_kernel=False) if architecture.recurrent else None
        if architecture.packs and (recurrent or not architecture.recurrent):
            take_over_temperature(network, PACKED_ATTENTION)
            config._attn_implementation = PACKED_ATTENTION
            graphs = network.device.type == "cuda" and Optimization.CUDA_GRAPHS in self._optimizations
            self._decoder = replace(self._decoder, own_cache=True, recurrent_layers=recurrent, cuda_graphs=graphs)

    @contextmanager
    def generating(self) -> Iterator[None]:
        """Get ready to answer. It is entered once, for all requests."""
        prepacks = self._decoder.own_cache and Optimization.PREPACKED_WEIGHTS in self._optimizations
        weights = (
            prepacked_weights(self._decoder.network, encoder=self._model.image_encoder) if prepacks else nullcontext()
        )
        with torch.no_grad(), compiled_only_if(False), weights:
            self._decoder = checked(self._decoder)
            yield

    def _encode(self, given: ModelInput) -> EncodedPrompt:
        if isinstance(given.content, str):
            return list(self._tokenizer(given.content, verbose=False)["input_ids"]), ()
        kwargs = self._settings.chat_template_kwargs | given.template_kwargs
        return self._model.encode_chat(given.content, given.tools, kwargs)

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _generate(self, requests: list[GenerationRequest], sampling: SamplingParams) -> list[list[int]]:
        """Generate a batch, or its halves if it does not fit in memory."""
        try:
            return replace(self._decoder, batch_size=len(requests)).generate(requests, sampling)
        except (RuntimeError, MemoryError) as error:
            if len(requests) == 1 or not is_out_of_memory(error):
                raise
        release_cached_memory()
        half = len(requests) // 2
        warn_once("A batch did not fit in memory, and is split. A lower batch size avoids that.")
        return self._generate(requests[:half], sampling) + self._generate(requests[half:], sampling)

    def answer(
        self, inputs: list[ModelInput], sampling: Sampling, should_stop: Callable[[list[int]], bool]
    ) -> list[Answer]:
        answers = {}
        requests = {}
        for index, given in enumerate(inputs):
            try:
                ids, images = self._encode(given)
            except BadRecord as error:
                answers[index] = Answer(problem=str(error))
                continue
            except TemplateError as error:
                answers[index] = Answer(problem=f"the chat template cannot render it: {error}")
                continue
            max_tokens = min(sampling.max_new_tokens, self._context_length - len(ids))
            if max_tokens < 1:
                problem = f"it has {len(ids):,} tokens, and fills the model's context of {self._context_length:,}"
                answers[index] = Answer(problem=problem)
            else:
                seed = derive_seed(sampling.seed, given.number)
                requests[index] = GenerationRequest(tuple(ids), max_tokens, seed, should_stop, images)
        completions = self._generate(list(requests.values()), SamplingParams(sampling.temperature, sampling.top_p))
        for index, ids in zip(requests, completions, strict=True):
            truncated = ids[-1] not in self._decoder.stop_ids
            ids = ids if truncated else ids[:-1]
            text = with_think_tags(self._tokenizer.decode(ids))
            answers[index] = Answer(self.decode(ids) if text is None else text, truncated)
        return [answers[index] for index in range(len(inputs))]


def _reply(model: AnsweringModel, connection: Connection, request: dict[str, Any]) -> None:
    sent = ""

    def after_token(ids: list[int]) -> bool:
        nonlocal sent
        if request["stream"]:
            text = model.decode(ids).rstrip("\N{REPLACEMENT CHARACTER}")  # The next token may complete a character.
            if len(text) > len(sent) and text.startswith(sent):
                send_message(connection, {"text": text[len(sent) :]})
                sent = text
        return connection.poll()  # The launcher asks to stop, or is gone.

    inputs = [ModelInput(**each) for each in request["inputs"]]
    answers = model.answer(inputs, Sampling(**request["sampling"]), after_token)
    if request["stream"] and answers[0].text.startswith(sent) and (rest := answers[0].text[len(sent) :]):
        send_message(connection, {"text": rest})
    send_message(connection, {"answers": list(map(asdict, answers))})


def main(run: str, folder: str, descriptor: str) -> None:
    log_to(sys.stderr)
    disable_progress_bar()
    with Connection(int(descriptor)) as connection, suppress(EOFError, ConnectionError):
        try:
            model = AnsweringModel(RunFolder(Path(run)), Path(folder))
            with model.generating():
                send_message(connection, {"answers": []})
                while True:
                    if request := receive_message(connection):
                        _reply(model, connection, request)
        except Exception as error:  # If the launcher has closed the connection, sending fails too, and ends this.
            is_refusal = isinstance(error, Refusal)
            message = str(error) if is_refusal else f"{type(error).__name__}: {error}"
            send_message(connection, {"error": redact(message), "refused": is_refusal})
            if wants_traceback():
                logger.exception("The model's process failed.")


if __name__ == "__main__":
    main(*sys.argv[1:])
