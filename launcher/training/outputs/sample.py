"""Generate text with a tuned model, loaded with plain transformers and PEFT as its users will load it."""

import logging
import textwrap
from functools import partial
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoTokenizer, GenerationConfig

from launcher.data.examples import Example
from launcher.recipe.schema import Config
from launcher.runs.outputs import OutputFolder
from launcher.support.files import write_json
from launcher.training.model.source import ModelSource

logger = logging.getLogger(__name__)
_SAMPLE_TOKENS = 48
_MAX_SAMPLE_MODEL_BYTES = 2**33  # Above this, loading the model twice more is not worth a sample.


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
    """The model in `folder`. If not `tuned`, it is the base model, with that folder's chat template and stop tokens."""

    def __init__(self, config: Config, folder: Path, *, tuned: bool = True) -> None:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        is_adapter = config.recipes.tuning.uses_adapters
        source = ModelSource(config, folder if is_adapter else None)
        self.network = source.load_pretrained(dtype, device, folder if tuned and not is_adapter else None)
        if tuned and is_adapter:
            self.network = PeftModel.from_pretrained(self.network, folder).get_base_model()
        self.stop_ids = GenerationConfig.from_pretrained(folder).eos_token_id
        self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=config.recipes.model.trust_remote_code)

    def generate(self, prompt_ids: list[int], max_new_tokens: int, temperature: float = 0.0) -> str:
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
    model = ExportedModel(config, outputs.model_dir, tuned=False)
    before = model.generate(prompt, _SAMPLE_TOKENS)
    sample = {"prompt": _logged("Prompt", model.tokenizer.decode(prompt)), "before": _logged("Before tuning", before)}
    del model
    sample["after"] = _logged("After tuning", ExportedModel(config, outputs.model_dir).generate(prompt, _SAMPLE_TOKENS))
    write_json(outputs.sample_file, sample)
