"""Generate text with a tuned model, loaded with plain transformers and PEFT as its users will load it."""

import logging
import secrets
import textwrap
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoTokenizer, GenerationConfig

from launcher.data.examples import Example, ImageSpan
from launcher.data.formats.messages import Tool, Turn
from launcher.data.formats.prompts import Prompt
from launcher.data.images.markers import IMAGE_TAG
from launcher.data.tokenization.chat_template import ChatTemplate
from launcher.data.tokenization.images import ImageTokens
from launcher.data.tokenization.rendering import render_prompt_with_images
from launcher.data.tokenization.reshaping import link_tool_calls
from launcher.recipe.schema import Config
from launcher.recipe.schema.optimizations import Optimization
from launcher.runs.outputs import OutputFolder
from launcher.support.files import write_json
from launcher.training.generation.decoding import Decoder
from launcher.training.generation.generator import GenerationRequest, SamplingParams
from launcher.training.model.source import ModelSource
from launcher.training.model.vision.encoder import ImageEncoder
from launcher.training.outputs.export import saved_model_source

logger = logging.getLogger(__name__)
_SAMPLE_TOKENS = 48
_MAX_SAMPLE_MODEL_BYTES = 2**33  # Above this, loading the model twice more is not worth a sample.
_MAX_SAMPLE_PROMPT_TOKENS = 2**15  # The sample is generated on one GPU, with none of the options for long examples.
EncodedPrompt = tuple[list[int], tuple[ImageSpan, ...]]


class _MaxLengthReached(Exception):
    def __init__(self, ids: torch.Tensor) -> None:
        self.ids = ids


def _stop_at_max_length(max_length: int, ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """Check the length on the host, as a logits processor.

    transformers reads even that limit back from the device, so it never stops on a simulated or faulty one.
    """
    if ids.shape[1] > max_length:
        raise _MaxLengthReached(ids[:, :max_length])
    return logits


class ExportedModel:
    """The model in `folder`. If not `tuned`, it is the base model, with that folder's chat template and stop tokens.

    It takes pictures only `with_images`, which loads its vision tower.
    """

    def __init__(self, config: Config, folder: Path, *, tuned: bool = True, with_images: bool = False) -> None:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        is_adapter = config.recipes.tuning.uses_adapters
        source = ModelSource(config, folder if is_adapter else None, with_images=with_images)
        self.network = source.load_pretrained(dtype, device, folder if tuned and not is_adapter else None)
        if tuned and is_adapter:
            self.network = PeftModel.from_pretrained(self.network, folder).get_base_model()
        self.stop_ids = GenerationConfig.from_pretrained(folder).eos_token_id
        self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=config.recipes.model.trust_remote_code)
        self.image_encoder = None
        self._template = None
        if with_images or source.config.model_type == "idefics3":  # Its text spells `<image>` out, as in training.
            # A full model does not need its base any more.
            files = (source if is_adapter or not tuned else saved_model_source(config, folder)).tokenizer_files()
            self._template = ChatTemplate(files.load(), self.tokenizer.chat_template, ImageTokens(files))
        if with_images:
            self.image_encoder = ImageEncoder(self.network, lambda: files, "none", dtype, device)
            self.image_encoder.uses_cache = (
                Optimization.IMAGE_CACHE not in config.recipes.training.disabled_optimizations
            )

    def encode_chat(self, turns: list[Turn], tools: list[Tool], variables: dict[str, Any]) -> EncodedPrompt:
        """Return a conversation's prompt tokens, and where its pictures are. Raises BadRecord, or Jinja's error."""
        if self._template:
            return render_prompt_with_images(Prompt(turns, tools, {}, None, False, variables), self._template)
        text = self.tokenizer.apply_chat_template(
            link_tool_calls(turns), tools=tools or None, add_generation_prompt=True, tokenize=False, **variables
        )
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]), ()

    def _generate_with_images(self, request: GenerationRequest, temperature: float) -> list[int]:
        """Decode with transformers' model and cache, from features that are computed as in training."""
        network = self.network.eval()
        decoder = Decoder(network, network.device, self.stop_ids, batch_size=1, image_encoder=self.image_encoder)
        defaults = network.generation_config
        sampling = SamplingParams(temperature, defaults.top_p or 1.0, defaults.top_k or 0)
        with torch.no_grad():
            return decoder.generate([request], sampling)[0]

    def generate(
        self, prompt_ids: list[int], max_new_tokens: int, temperature: float = 0.0, images: tuple[ImageSpan, ...] = ()
    ) -> str:
        if images:
            request = GenerationRequest(tuple(prompt_ids), max_new_tokens, secrets.randbits(32), images=images)
            return str(
                self.tokenizer.decode(self._generate_with_images(request, temperature), skip_special_tokens=True)
            )
        ids = torch.tensor([prompt_ids], device=self.network.device)
        sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        try:
            output = self.network.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=max_new_tokens,
                eos_token_id=self.stop_ids,
                pad_token_id=self.stop_ids[0],
                logits_processor=[partial(_stop_at_max_length, len(prompt_ids) + max_new_tokens)],
                **sampling,
            )
        except _MaxLengthReached as stopped:
            output = stopped.ids
        return str(self.tokenizer.decode(output[0, len(prompt_ids) :], skip_special_tokens=True))


def _logged(heading: str, text: str) -> str:
    logger.info("%s:\n%s", heading, textwrap.indent(text.strip(), "    "))
    return text.strip()


def show_before_and_after(config: Config, outputs: OutputFolder, example: Example) -> None:
    """Log the base model's and the tuned model's answers to an example's prompt, and save them in sample.json."""
    if sum(path.stat().st_size for path in ModelSource(config).weight_files) > _MAX_SAMPLE_MODEL_BYTES:
        logger.warning("No sample is shown for a model of this size. Try it with `hyperlaunch generate`.")
        return
    sequence = example.sequences[0]
    if config.recipes.technique.data_kind == "text":
        prompt = sequence.ids[: min(_SAMPLE_TOKENS, len(sequence.ids) - 1)].tolist()
    else:  # A prompt for reinforcement learning has no answer, and so no label.
        prompt = sequence.ids[: sequence.loss_mask.argmax() or len(sequence.ids)].tolist()
    if len(prompt) > _MAX_SAMPLE_PROMPT_TOKENS:
        logger.warning("No sample is shown for a prompt of %s tokens. Try `hyperlaunch generate`.", f"{len(prompt):,}")
        return
    images = tuple(span for span in sequence.images if span.stop <= len(prompt))
    model = ExportedModel(config, outputs.model_dir, tuned=False, with_images=bool(images))
    before = model.generate(prompt, _SAMPLE_TOKENS, images=images)
    ends = [0, *(position for span in images for position in (span.start, span.stop)), len(prompt)]
    texts = (model.tokenizer.decode(prompt[start:stop]) for start, stop in zip(ends[::2], ends[1::2], strict=True))
    sample = {"prompt": _logged("Prompt", IMAGE_TAG.join(texts)), "before": _logged("Before tuning", before)}
    del model
    model = ExportedModel(config, outputs.model_dir, with_images=bool(images))
    sample["after"] = _logged("After tuning", model.generate(prompt, _SAMPLE_TOKENS, images=images))
    write_json(outputs.sample_file, sample)
