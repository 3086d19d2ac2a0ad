"""Compare an export with the trained model: its prompt tokens, and its logits or its greedy answers."""

import logging
import math
import shutil
from itertools import takewhile
from pathlib import Path
from typing import Any

import psutil
import torch
from peft import PeftModel
from transformers import AutoTokenizer

from launcher.data.model.weights import tensor_shapes
from launcher.recipe.schema import Config
from launcher.recipe.schema.model import ADAPTER_CONFIG
from launcher.recipe.template_defaults import saved_template_kwargs
from launcher.runs.outputs import OutputFolder
from launcher.support.errors import Failure
from launcher.support.files import read_json
from launcher.training.model.source import ModelSource
from launcher.training.outputs import llama_cpp
from launcher.training.outputs.export import saved_model_source

logger = logging.getLogger(__name__)
_QUESTION = {"role": "user", "content": "What is 17 + 25? Answer in the café's words."}
_CHATS = [[_QUESTION], [_QUESTION, {"role": "assistant", "content": "It is 42."}, {"role": "user", "content": "Why?"}]]
_MAX_TOKENS = 512
_ANSWER_TOKENS = 16
_COMPARED_POSITIONS = 32
_BYTES_PER_PARAMETER = 6  # The weights in float32, and the 16-bit files while they are loaded.
# The logits' relative error at the median position. Rounding can send a few tokens to other experts.
_MAX_ERROR = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.1}
_MAX_LOGIT_GAP = 0.5  # llama.cpp's arithmetic may break a near tie the other way.


def _failure(problem: str) -> Failure:
    return Failure(f"The export differs from the trained model, and was not saved: {problem}. --no-check saves it.")


class ExportCheck:
    """Compares exports with the model or the adapter in the folder `trained`, on the CPU and one model at a time."""

    def __init__(self, config: Config, outputs: OutputFolder, trained: Path) -> None:
        self._config = config
        self._trained = trained
        self._chats = [] if config.recipes.technique.data_kind == "text" else _CHATS
        tokenizer = self._tokenizer(trained)
        system_prompt = config.recipes.data.system_prompt
        system = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self._variables = saved_template_kwargs(trained) | config.recipes.model.chat_template_kwargs
        self._prompt_ids = self._tokenize(tokenizer, system, self._variables)
        samples = (read_json(outputs.data_file) or {}).get("samples", [])
        samples = [sample for sample in samples if "images" not in sample]  # Their text is not what the model saw.
        from_data = [tokenizer.encode(self._prompt_of(sample), add_special_tokens=False) for sample in samples]
        length = max(1, min(_MAX_TOKENS, config.recipes.data.max_length) - _ANSWER_TOKENS)
        self._inputs = [ids[-length:] for ids in (*self._prompt_ids, *from_data) if ids]
        self._with_images = outputs.has_images()
        self._image_check = None
        if self._with_images:
            from launcher.training.outputs.image_check import ImageCheck  # It imports Pillow.

            self._image_check = ImageCheck(self._source(trained), tokenizer, self._variables, system)

    @staticmethod
    def _prompt_of(sample: dict[str, Any]) -> str:
        return "".join(part["text"] for part in takewhile(lambda part: not part["trained"], sample["parts"]))

    def _tokenizer(self, folder: Path) -> Any:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=self._config.recipes.model.trust_remote_code)

    def _tokenize(self, tokenizer: Any, system: list[dict[str, str]], variables: dict[str, Any]) -> list[list[int]]:
        if not self._chats:
            return [tokenizer.encode(_QUESTION["content"])]
        options = {"add_generation_prompt": True, "return_dict": False, **variables}
        return [tokenizer.apply_chat_template([*system, *chat], **options) for chat in self._chats]

    def _source(self, folder: Path) -> ModelSource:
        if (folder / ADAPTER_CONFIG).exists():
            return ModelSource(self._config, folder, with_images=self._with_images)
        return saved_model_source(self._config, folder, with_images=self._with_images)

    def _can_run(self) -> bool:
        """Tell whether the trained model can run here. If not, say that only the tokens were compared."""
        source = self._source(self._trained)
        needed = _BYTES_PER_PARAMETER * sum(map(math.prod, tensor_shapes(source.folder).values()))
        if source.quantization:
            reason = f"the base model's {source.quantization} weights are quantized"
        elif needed > psutil.virtual_memory().available:
            reason = f"running the model needs {needed / 2**30:.0f} GiB of free memory"
        else:
            return True
        logger.warning("Only the export's prompt tokens were checked, and not its weights: %s.", reason)
        return False

    def _logits(self, folder: Path, sequences: list[list[int]], *, with_picture: bool = False) -> list[torch.Tensor]:
        """Return the logits at the last positions of each sequence, from plain transformers and PEFT.

        Those of the prompt with a picture come last, if they are asked for and the model takes pictures.
        """
        is_adapter = (folder / ADAPTER_CONFIG).exists()
        model = self._source(folder).load_pretrained(torch.float32, torch.device("cpu"))
        if is_adapter:
            model = PeftModel.from_pretrained(model, folder, torch_device="cpu")
        with torch.no_grad():
            outputs = (model(input_ids=torch.tensor([ids]), use_cache=False) for ids in sequences)
            logits = [output.logits[0, -_COMPARED_POSITIONS:].clone() for output in outputs]
            if with_picture and self._image_check:
                logits.append(self._image_check.logits(model.get_base_model() if is_adapter else model))
        return logits

    def in_transformers(self, exported: Path, dtype: str) -> None:
        """Check a model or an adapter. It gets no system prompt and no template variables, so it must bring its own."""
        tokenizer = self._tokenizer(exported)
        if self._tokenize(tokenizer, [], {}) != self._prompt_ids:
            raise _failure("its prompts have other tokens")
        if self._image_check and (problem := self._image_check.processor_problem(exported, tokenizer)):
            raise _failure(problem)
        if not self._can_run():
            return
        by_prompt = [self._logits(folder, self._inputs, with_picture=True) for folder in (self._trained, exported)]
        expected, actual = map(torch.cat, by_prompt)
        if not expected.isfinite().all():
            logger.warning("The trained model's own logits are not finite, so the export's were not checked.")
            return
        errors = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-12)
        error = float(errors.median())
        if self._image_check:  # By itself, or the text's positions would outvote it.
            error = float(errors.median().maximum(errors[-len(by_prompt[0][-1]) :].median()))
        if not math.isfinite(error):
            raise _failure(f"its logits are not finite. The weights may not fit in {dtype}")
        if error > _MAX_ERROR[dtype]:
            raise _failure(f"its logits are off by {error:.2%}, where {dtype} allows {_MAX_ERROR[dtype]:.1%}")
        also = ", with a picture too" if self._image_check else ""
        logger.info(
            "Checked: the trained model's prompt tokens, and its logits within %.2f%%%s.", max(100 * error, 0.01), also
        )

    def _compare_prompts(self, post: llama_cpp.Post) -> None:
        bodies = [{"messages": chat, "chat_template_kwargs": self._variables} for chat in self._chats]
        texts = [post("apply-template", body)["prompt"] for body in bodies] or [_QUESTION["content"]]
        for text, expected in zip(texts, self._prompt_ids, strict=True):
            if (actual := post("tokenize", {"content": text, "add_special": True})["tokens"]) != expected:
                logger.warning(
                    "llama.cpp gives a prompt other tokens than training did, which can change the answers. Try the "
                    "model on your own data.\n  Training:  %s\n  llama.cpp: %s",
                    expected,
                    actual,
                )
                return
        logger.info("Checked in llama.cpp: the trained model's prompt tokens.")

    def in_llama_cpp(self, gguf: Path, quantization: str | None) -> None:
        """Check a GGUF file. Quantization is expected to change some answers, so that is only a warning."""
        if not shutil.which(llama_cpp.SERVER):
            logger.warning("The GGUF file was not checked: there is no llama-server. %s", llama_cpp.INSTALL_PROGRAMS)
            return
        greedy = {"n_predict": _ANSWER_TOKENS, "temperature": 0, "repeat_penalty": 1, "return_tokens": True}
        with llama_cpp.serving(gguf, context_length=2 * _MAX_TOKENS) as post:
            self._compare_prompts(post)
            if not self._can_run():
                return
            answers = [post("completion", {"prompt": ids, **greedy})["tokens"] for ids in self._inputs]
        sequences = [prompt + answer[:-1] for prompt, answer in zip(self._inputs, answers, strict=True)]
        gaps = []  # For each answer, how far the trained model puts one of its tokens below its own choice.
        for logits, answer in zip(self._logits(self._trained, sequences), answers, strict=True):
            logits = logits[-len(answer) :]
            gaps.append(float((logits.amax(dim=1) - logits[range(len(answer)), answer]).max()))
        same = f"{gaps.count(0)} of {len(gaps)} greedy answers are the same"
        if max(gaps) <= _MAX_LOGIT_GAP:
            logger.info("Checked in llama.cpp: %s%s.", same, ", and the rest differ at a near tie" if any(gaps) else "")
        elif quantization:
            logger.warning("Quantizing to %s changes the model: only %s. More bits keep it closer.", quantization, same)
        else:
            raise _failure(f"in llama.cpp, only {same}")
