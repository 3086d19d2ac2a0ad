"""A pretrained model's files. Weights are read one block at a time, so that no process holds them all."""

import copy
import json
import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError, safe_open
from torch.overrides import TorchFunctionMode
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    Mxfp4Config,
)
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    convert_and_load_state_dict_in_model,
    dot_natural_key,
    rename_source_key,
)
from transformers.initialization import no_init_weights
from transformers.integrations.mxfp4 import Mxfp4Dequantize
from transformers.modeling_utils import LoadStateDictConfig
from transformers.quantizers import AutoHfQuantizer
from transformers.utils import cached_file
from transformers.utils import logging as transformers_logging

from launcher.data.files.listing import OutOfReach
from launcher.data.model.config import require_readable_weights
from launcher.data.model.rope_scaling import no_rope_refusal, rope_settings
from launcher.data.model.s3 import local_model
from launcher.data.model.weights import StoredTensor, tensor_shapes, tensors_in
from launcher.data.tokenization.tokenizer import TokenizerFiles
from launcher.recipe.schema import Config
from launcher.recipe.schema.model import is_hub_model
from launcher.recipe.secrets import hub_token
from launcher.support.errors import Refusal
from launcher.training.model.resizing import AddedTokens
from launcher.training.model.structure import is_tied, parameter_refs, vocabulary_layers
from launcher.training.model.weight_names import starting_adapter_keys, were_trained_with_images

logger = logging.getLogger(__name__)
_COMPARE_CHUNK_ROWS = 4096


class _ExpertsOnMeta(TorchFunctionMode):
    """Creates fused experts on the meta device. Some models zero gigabytes of them before accelerate can drop them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.zeros and (on_meta := func(*args, **{**(kwargs or {}), "device": "meta"})).ndim == 3:
            return on_meta
        return func(*args, **(kwargs or {}))


def auto_class(config: Any) -> Any:
    """Return the class that loads a model. transformers lists some, such as Ministral 3, only as image-text models."""
    has_remote_class = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    if has_remote_class or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM
    return AutoModelForImageTextToText if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING else AutoModelForCausalLM


@dataclass(frozen=True)
class StoredRows:
    """Where some rows of a weight are in the model's files."""

    rows: range
    full_shape: torch.Size
    keys: list[tuple[Path, str]]
    is_sliced: bool  # Each of the keys holds all rows. Otherwise each holds one of `rows`, as an expert's weight does.


def _stacks_rows(operations: list[Any]) -> bool:
    """Tell whether a conversion makes each row of a weight from tensors of its own, as it does for experts."""
    first, *others = operations
    joins_columns = all(isinstance(each, Concatenate) and each.dim > 0 for each in others)
    return isinstance(first, MergeModulelist) and first.dim == 0 and joins_columns


class ModelSource:
    """A model on the Hugging Face Hub, on S3 or in a folder: its config, its files, and its tensors by name.

    Its config, models and tensors all have the rows of `model.special_tokens`, as if the files held them. They also
    have the RoPE scaling of the recipe, and of the adapter that it starts from. `adapter` stands in for that one.

    `with_images` gives the class of `AutoModelForImageTextToText`, in which some families' weights have other names.
    So does an adapter that was trained with pictures, or `trained`, the names of such a run's weights.
    """

    reads_from_files = True  # False in a subclass whose `read` gets tensors elsewhere.

    def __init__(
        self, config: Config, adapter: Path | None = None, *, with_images: bool = False, trained: Collection[str] = ()
    ) -> None:
        if adapter:
            trained = tensor_shapes(adapter)
        transformers_logging.disable_progress_bar()
        self.name = config.recipes.model.name_or_path
        self.revision = config.recipes.model.revision if is_hub_model(self.name) else None
        self.tokenizer_files = partial(TokenizerFiles.of, config)  # Finding them may take a download.
        self._hub_options = {"token": hub_token(config), "revision": self.revision}
        self._trust_remote_code = config.recipes.model.trust_remote_code
        try:
            location = local_model(self.name, preview=True)
        except OutOfReach:
            location = self.location
        try:
            self.config = AutoConfig.from_pretrained(
                location, trust_remote_code=self._trust_remote_code, **self._hub_options
            )
        except (OSError, ValueError) as error:
            raise Refusal(f"recipes.model.name_or_path: cannot load {self.name}: {error}") from error
        trained = [*trained, *starting_adapter_keys(config.recipes.model)]
        self.with_images = with_images or were_trained_with_images(trained, self.config)
        self.auto_class = AutoModelForImageTextToText if self.with_images else auto_class(self.config)
        require_readable_weights(self.name, getattr(self.config, "quantization_config", None))
        self.quantization: str | None = (getattr(self.config, "quantization_config", None) or {}).get("quant_method")
        self._dequantizer = None
        if self.quantization == "mxfp4":  # It has no backward pass.
            self._dequantizer = AutoHfQuantizer.from_config(Mxfp4Config(dequantize=True), pre_quantized=True)
            self.quantization = None
            del self.config.quantization_config
        self.added_tokens: AddedTokens | None = None
        if config.recipes.model.special_tokens:
            text_config = self.config.get_text_config()
            self.added_tokens = AddedTokens.of(TokenizerFiles.of(config), text_config.vocab_size)
            text_config.vocab_size = self.added_tokens.size
        stored = self.config.get_text_config().to_dict()
        self.rope_settings = rope_settings(config, stored, adapter)
        if self.rope_settings and not stored.get("rope_parameters"):
            raise no_rope_refusal(self.name)
        self.config.get_text_config().update(self.rope_settings)

    @cached_property
    def location(self) -> str:
        """What `from_pretrained` takes: the model's name, or for one on S3, the folder that it is downloaded to."""
        return local_model(self.name)

    def file(self, name: str) -> Path | None:
        """Return the local path of one of the model's files, downloaded if need be, or None if it has none."""
        quiet = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        found = cached_file(self.location, name, **self._hub_options, **quiet)
        return Path(found) if found else None

    @cached_property
    def weight_files(self) -> list[Path]:
        """The files that hold the weights, downloaded if need be."""
        for name in ("model.safetensors", "pytorch_model.bin"):
            if single := self.file(name):
                return [single]
            if index := self.file(f"{name}.index.json"):
                weight_map = json.loads(index.read_text())["weight_map"]
                shards = {shard: self.file(shard) for shard in set(weight_map.values())}
                if missing := sorted(shard for shard, path in shards.items() if path is None):
                    raise Refusal(f"{self.name} lacks {missing[0]}. Download or copy the model again.")
                return sorted(path for path in shards.values() if path)
        raise Refusal(f"recipes.model.name_or_path: found no weights for {self.name}, such as model.safetensors.")

    @property
    def folder(self) -> Path:
        """Where the model's files are on this machine, with the weights downloaded."""
        return self.weight_files[0].parent

    def generation_config(self) -> Any:
        if path := self.file("generation_config.json"):
            return GenerationConfig.from_pretrained(path.parent)
        return GenerationConfig.from_model_config(self.config)

    def stop_token_ids(self, template_ids: list[int]) -> list[int]:
        """Return the tokens that end a completion: the chat template's, and then the model's own."""
        eos = self.generation_config().eos_token_id
        model_ids = [eos] if isinstance(eos, int) else eos or []
        return list(dict.fromkeys([*template_ids, *model_ids]))

    def _meta_model(self, dtype: torch.dtype, *, as_stored: bool = False) -> Any:
        with init_empty_weights(include_buffers=False), no_init_weights(), _ExpertsOnMeta():
            config = copy.deepcopy(self.config)
            if as_stored and self.added_tokens:
                config.get_text_config().vocab_size = self.added_tokens.stored_size
            model = self.auto_class.from_config(config, dtype=dtype, trust_remote_code=self._trust_remote_code)
        model.tie_weights()
        return model

    def _are_equal(self, first: tuple[Path, str], second: tuple[Path, str], rows: int) -> bool:
        with ExitStack() as files:
            one, other = (self._open(path, files)[key] for path, key in (first, second))
            for start in range(0, rows, _COMPARE_CHUNK_ROWS):
                span = slice(start, min(rows, start + _COMPARE_CHUNK_ROWS))
                if not torch.equal(one[span].float(), other[span].float()):
                    return False
        return True

    @cached_property
    def has_untied_head(self) -> bool:
        """Whether config.json says that lm_head is tied to the embeddings, while the files hold a different one."""
        if self.quantization or not self._config_ties_embeddings:
            return False
        model = self._meta_model(torch.float32, as_stored=True)
        head = model.get_output_embeddings().weight
        names = [name for name, weight in model.named_parameters(remove_duplicate=False) if weight is head]
        stored_keys = self._find_stored_keys(model)
        stored = [stored_keys[name][0] for name in names if name in stored_keys]
        return any(not self._are_equal(stored[0], other, len(head)) for other in stored[1:])

    @property
    def _config_ties_embeddings(self) -> bool:
        configs = (self.config, self.config.get_text_config())
        return any(getattr(config, "tie_word_embeddings", False) for config in configs)

    def untie_head(self) -> None:
        """Say in `config` that the LM head has a weight of its own."""
        self.config.tie_word_embeddings = False
        self.config.get_text_config().tie_word_embeddings = False

    def meta_model(self, dtype: torch.dtype, *, as_stored: bool = False) -> Any:
        """Create the model with its parameters on the meta device. Buffers such as rotary frequencies are real.

        If the files hold an lm_head of their own, it is untied, as in transformers. `config` then says so, for exports.
        """
        if self.has_untied_head and self._config_ties_embeddings:
            logger.warning("%s has its own lm_head, so tie_word_embeddings in its config.json is ignored.", self.name)
            self.untie_head()
        return self._meta_model(dtype, as_stored=as_stored)

    def load_pretrained(self, dtype: torch.dtype, device: torch.device, folder: Path | None = None) -> Any:
        """Load all weights with `from_pretrained`: for generation, and for those that only their quantizer can read."""
        options = {"dtype": dtype, "device_map": {"": device}, "trust_remote_code": self._trust_remote_code}
        if self._dequantizer and not folder:
            options["quantization_config"] = Mxfp4Config(dequantize=True)
        options["use_kernels"] = False  # By default transformers would download kernels from the Hub on CUDA.
        if self.rope_settings and not folder:
            trust = self._trust_remote_code
            stored = AutoConfig.from_pretrained(self.location, trust_remote_code=trust, **self._hub_options)
            stored.get_text_config().update(self.rope_settings)
            options["config"] = stored
        model = self.auto_class.from_pretrained(folder or self.location, **options, **self._hub_options)
        if self.added_tokens and not folder:
            self._add_tokens(model, self.added_tokens)
        return model

    @staticmethod
    def _add_tokens(model: Any, added: AddedTokens) -> None:
        if added.size != added.stored_size:
            if not is_tied(model):  # Resizing ties the two if the config says so, even where the files did not.
                model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
            model.resize_token_embeddings(added.size, mean_resizing=False)
        for weight in {weight for _, layer in vocabulary_layers(model).values() for weight in layer.parameters()}:
            weight.data = added.with_new_rows(weight.data[: len(weight) - added.size + added.stored_size])

    @cached_property
    def _loading_model(self) -> Any:
        """A meta model that transformers loads tensors into. `read` then takes them out again."""
        return self.meta_model(torch.float32, as_stored=True)

    @cached_property
    def _conversions(self) -> list[Any]:
        return list(get_model_conversion_mapping(self._loading_model, None, self._dequantizer))

    @staticmethod
    def _open(path: Path, files: ExitStack) -> dict[str, Any]:
        """Return a file's tensors by key, without reading them yet."""
        if path.suffix == ".bin":
            return dict(torch.load(path, mmap=True, weights_only=True))
        try:
            file = files.enter_context(safe_open(path, framework="pt"))
        except SafetensorError as error:
            raise Refusal(f"{path} is damaged or half downloaded ({error}). Delete it and get it again.") from error
        return {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (not a dict)

    def _find_stored_keys(self, model: Any) -> dict[str, list[tuple[Path, str]]]:
        """Map each of the model's tensors to the files and keys that transformers makes it from."""
        conversions = list(get_model_conversion_mapping(model, None, self._dequantizer))
        renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
        expected = model.state_dict()
        stored_keys = defaultdict(list)
        for path in self.weight_files:
            with ExitStack() as files:
                for key in self._open(path, files):
                    name, _ = rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
                    stored_keys[name if name in expected else key].append((path, key))
        return stored_keys

    @cached_property
    def _stored_keys(self) -> dict[str, list[tuple[Path, str]]]:
        return self._find_stored_keys(self._loading_model)

    def multimodal_key_map(self) -> dict[str, str] | None:
        """Map each tensor to its stored key, if this is a multimodal model or its text part, and only names differ."""
        if self.config.get_text_config() is self.config:
            return None
        expected = self._loading_model.state_dict()
        key_map = {name: stored[0][1] for name, stored in self._stored_keys.items() if name in expected}
        converters = [entry for entry in self._conversions if isinstance(entry, WeightConverter)]
        if any(rename_source_key(key, [], converters)[1] for key in key_map.values()):
            return None
        return key_map

    def non_text_tensors(self) -> Iterator[dict[str, torch.Tensor]]:
        """Yield the stored tensors that the text model does not use, such as a vision tower's, one at a time."""
        expected = self._loading_model.state_dict()
        unused = [entry for name, stored in self._stored_keys.items() if name not in expected for entry in stored]
        for path, key in unused:
            with ExitStack() as files:
                yield {key: self._open(path, files)[key][...]}

    @cached_property
    def _stored_tensors(self) -> dict[tuple[Path, str], StoredTensor]:
        """The place of each file's keys. Those of a pytorch_model.bin are not known."""
        return {(path, tensor.name): tensor for path in self.weight_files for tensor in tensors_in(path)}

    @cached_property
    def _expected_tensors(self) -> dict[str, torch.Tensor]:
        return self._loading_model.state_dict()

    def _converter_of(self, key: str) -> tuple[str | None, list[Any]]:
        """Return the pattern by which one of transformers' converters takes a stored key, and its operations."""
        renamings = [entry for entry in self._conversions if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in self._conversions if isinstance(entry, WeightConverter)]
        _, pattern = rename_source_key(key, renamings, converters)
        by_pattern = {each: converter.operations for converter in converters for each in converter.source_patterns}
        return pattern, by_pattern.get(pattern, [])

    def locate_rows(self, name: str, rows: range) -> StoredRows | None:
        """Find some rows of a weight in the files. Returns None if it has to be read whole, or is not as expected."""
        keys = self._stored_keys.get(name, []) if self.reads_from_files else []
        if not keys or not all(key in self._stored_tensors for key in keys):
            return None
        shape = self._expected_tensors[name].shape
        stored_shapes = [self._stored_tensors[key].shape for key in keys]
        _, operations = self._converter_of(keys[0][1])
        if not operations:
            return StoredRows(rows, shape, keys, is_sliced=True) if stored_shapes == [tuple(shape)] else None
        if all(isinstance(each, Mxfp4Dequantize) for each in operations):
            has_same_rows = all(each[:1] == shape[:1] for each in stored_shapes)
            return StoredRows(rows, shape, keys, is_sliced=True) if has_same_rows else None
        if not _stacks_rows(operations):
            return None
        by_pattern = defaultdict(list)
        for path, key in sorted(keys, key=lambda entry: dot_natural_key(entry[1])):
            by_pattern[self._converter_of(key)[0]].append((path, key))
        if any(len(stack) != shape[0] for stack in by_pattern.values()):
            return None
        return StoredRows(rows, shape, [stack[row] for stack in by_pattern.values() for row in rows], is_sliced=False)

    def byte_ranges(self, name: str, stored: StoredRows | None = None) -> Iterator[tuple[Path, range]]:
        """Yield the parts of the files that hold a tensor, or just the `stored` rows of it, where they are known."""
        if not self.reads_from_files:
            return
        for key in stored.keys if stored else self._stored_keys.get(name, []):
            if tensor := self._stored_tensors.get(key):
                span = range(tensor.start, tensor.start + tensor.size_bytes)
                if stored and stored.is_sliced:
                    row_bytes = tensor.size_bytes // stored.full_shape[0]
                    span = span[stored.rows.start * row_bytes : stored.rows.stop * row_bytes]
                yield tensor.path, span

    def _convert(
        self, names: Collection[str], dtype: torch.dtype, shards: Mapping[str, StoredRows]
    ) -> dict[str, torch.Tensor]:
        """Have transformers make these tensors from the files. Of those in `shards`, it gets only some rows."""
        refs = {name: ref for name, ref in parameter_refs(self._loading_model).items() if name in names}
        keys = {name: shards[name].keys if name in shards else self._stored_keys.get(name, ()) for name in names}
        shapes = {name: ref.get().shape for name, ref in refs.items()}
        for name, ref in refs.items():  # transformers casts each weight to the dtype of the parameter that it replaces.
            ref.clear(dtype, (len(shards[name].rows), *shapes[name][1:]) if name in shards else None)
        options = LoadStateDictConfig(dtype=dtype, weight_mapping=self._conversions, hf_quantizer=self._dequantizer)
        with ExitStack() as files:
            opened = {path: self._open(path, files) for path in {path for each in keys.values() for path, _ in each}}
            state = {key: opened[path][key] for each in keys.values() for path, key in each}
            for stored in shards.values():
                if stored.is_sliced:
                    state |= {key: state[key][stored.rows.start : stored.rows.stop] for _, key in stored.keys}
            report, _ = convert_and_load_state_dict_in_model(self._loading_model, state, options)
        if problems := report.mismatched_keys or report.conversion_errors:
            raise Refusal(f"The weights of {self.name} do not match its config.json: {next(iter(problems))}.")
        tensors = {name: ref.get().detach() for name, ref in refs.items() if name not in report.missing_keys}
        for name, ref in refs.items():
            ref.clear(dtype, shapes[name])
        return tensors

    def read_rows(self, shards: Mapping[str, StoredRows], dtype: torch.dtype) -> dict[str, torch.Tensor]:
        """Read the rows that `locate_rows` found. They are as stored, without those of `model.special_tokens`."""
        return self._convert(shards, dtype, shards)

    def read(self, names: Collection[str], dtype: torch.dtype) -> dict[str, torch.Tensor]:
        """Read the model's tensors with these names, if the files have them. Parameters are cast to `dtype`."""
        tensors = self._convert(names, dtype, shards={})
        if self.added_tokens:
            layers = [layer for _, layer in vocabulary_layers(self._loading_model).values()]
            for name in tensors:
                if self._loading_model.get_submodule(name.rpartition(".")[0]) in layers:
                    tensors[name] = self.added_tokens.with_new_rows(tensors[name])
        return tensors
