"""Find, hash and load a model's tokenizer and chat template, without importing torch."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from launcher.data.cache import content_hash, entry_path, get_or_build_checked, stable_hash
from launcher.data.files.listing import OutOfReach
from launcher.data.files.remote import describe_hub_error
from launcher.data.model.config import model_config, text_config
from launcher.data.model.s3 import local_model
from launcher.data.tokenization.python_tokenizer import PythonTokenizer
from launcher.data.tokenization.tokenizer_export import BACKEND_FILE, SETTINGS_FILE, TokensToAdd, export_tokenizer
from launcher.recipe.schema import Config
from launcher.recipe.schema.base import exists
from launcher.recipe.schema.model import is_template_path
from launcher.recipe.secrets import hub_token
from launcher.recipe.template_defaults import without_system_prompt
from launcher.support.errors import Refusal
from launcher.support.files import read_json, read_text
from launcher.support.resources import child_python_path

_VOCABULARY_FILES = ["tokenizer.json", "tekken.json", "vocab.*", "*.model"]
_TOKENIZER_FILES = [
    *_VOCABULARY_FILES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt", "config.json"),
    *("chat_template.*", "additional_chat_templates/*"),
]
# The vocabulary comes last, so that a download that was cut short is not taken for a complete one.
_USUAL_FILES = [
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "merges.txt"),
    *("tokenizer.json", "tekken.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt"),
]


@dataclass(frozen=True)
class Tokenizer:
    """The parts of a transformers tokenizer that we use. It loads in a fraction of the time."""

    backend: Any  # A `tokenizers.Tokenizer`, or a `PythonTokenizer`.
    special_tokens: dict[str, Any]  # By the names that templates use, such as `eos_token`.
    chat_template: str | dict[str, str] | None
    adds_bos: bool
    new_token_ids: Sequence[int] = ()  # Of `model.special_tokens`, those that the model's own tokenizer lacks.

    @property
    def eos(self) -> str:
        return str(self.special_tokens["eos_token"])

    @cached_property
    def added_tokens(self) -> dict[str, bool]:
        """The tokens that are never split, each with whether it is marked as special."""
        added = self.backend.get_added_tokens_decoder().values()
        return {token.content: token.special for token in added if token.content.strip()}

    def ids(self, text: str) -> list[int]:
        """Tokenize text, and add no special tokens."""
        return list(self.backend.encode(text, add_special_tokens=False).ids)

    def continuing_ids(self, text: str) -> list[int]:
        """Tokenize text that continues other text. SentencePiece would put a space before the start of a text."""
        ids = self.ids(self.eos + text)[1:]
        return ids if self.decode(ids[:1])[:1].isspace() == text[:1].isspace() else self.ids(text)

    def decode(self, ids: list[int]) -> str:
        return str(self.backend.decode(ids, skip_special_tokens=False))


@lru_cache(maxsize=4)
def _load(exported: Path) -> Tokenizer:
    import tokenizers

    path = exported / BACKEND_FILE
    backend = tokenizers.Tokenizer.from_file(str(path)) if path.exists() else PythonTokenizer(exported)
    return Tokenizer(backend, **(read_json(exported / SETTINGS_FILE) or {}))


def _has_vocabulary(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _VOCABULARY_FILES)


def _file_hashes(folder: Path, patterns: list[str]) -> dict[str, str]:
    paths = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    return {path.name: content_hash(path) for path in paths}


def tokenizer_fingerprint(folder: Path) -> str | None:
    """Hash the tokenizer's files and the chat template in a model's folder."""
    hashes = _file_hashes(folder, [pattern for pattern in _TOKENIZER_FILES if pattern != "config.json"])
    return stable_hash(hashes) if hashes else None


def _download_by_name(name: str, revision: str | None, token: str | None) -> Path:
    """Download the usual tokenizer files one by one, for a mirror of the Hub that cannot list a model's files."""
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

    # One plain request comes first, because a download would keep retrying where there is no network.
    hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json", revision=revision), token=token)
    folder = Path(hub.hf_hub_download(name, "config.json", revision=revision, token=token)).parent
    for filename in _USUAL_FILES:
        try:
            hub.hf_hub_download(name, filename, revision=folder.name, token=token)
        except EntryNotFoundError as error:  # Also raised for a lost connection. A mirror's bare 404 is its cause.
            cause = error if isinstance(error, HfHubHTTPError) else error.__cause__
            if not (isinstance(cause, HfHubHTTPError) and cause.response.status_code == 404):
                raise
    return folder


def _hub_folder(name: str, revision: str | None, patterns: list[str], token: str | None) -> Path:
    """Return the folder in the Hub's cache that has a model's tokenizer files, and download them if needed."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class Silent(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    problem = f"no tokenizer of {name} is on the hub or in its local cache"
    folder: str | None
    try:
        folder = snapshot_download(name, revision=revision, allow_patterns=patterns, token=token, tqdm_class=Silent)
    except Exception as error:  # The client's errors share no base class with those of its HTTP library.
        problem = f"cannot get {name}: {describe_hub_error(error)}"
        # Offline, transformers too makes do with the files that it fetched earlier.
        folder = getattr(error, "snapshot_path", None)
    if folder and _has_vocabulary(Path(folder)):
        return Path(folder)
    with suppress(Exception):  # The first problem says more, such as that the model is gated.
        if _has_vocabulary(downloaded := _download_by_name(name, revision, token)):
            return downloaded
    raise OutOfReach(f"recipes.model.name_or_path: {problem}.")


def _custom_template(given: str | None) -> str | None:
    if given and exists(given):
        return read_text(Path(given).expanduser())
    if given and is_template_path(given):
        raise OutOfReach(f"recipes.model.chat_template: {given} is not on this machine.")
    return given or None


@dataclass(frozen=True)
class TokenizerFiles:
    """A tokenizer's files on this machine. Their hash is known without loading them."""

    name: str
    folder: Path
    files_key: str
    custom_template: str | None  # The recipe's chat template, which replaces the model's.
    trust_remote_code: bool
    tokens_to_add: TokensToAdd = ()
    keeps_system_prompt: bool = True  # The one that an earlier run wrote into the model's chat template.
    image_max_tokens: int | None = None
    hub_token: str | None = field(default=None, repr=False, compare=False)  # For the image processor's files.

    @classmethod
    def of(cls, config: Config) -> "TokenizerFiles":
        model = config.recipes.model
        name = model.name_or_path
        template = _custom_template(model.chat_template)
        patterns = [*_TOKENIZER_FILES, "*.py"] if model.trust_remote_code else _TOKENIZER_FILES
        token = None
        if exists(path := local_model(name, preview=True)):
            folder = Path(path).expanduser()
            if not _has_vocabulary(folder):
                raise OutOfReach(f"recipes.model.name_or_path: {name} holds no tokenizer. Save the model's into it.")
        elif name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise OutOfReach(f"recipes.model.name_or_path: {name} is not on this machine.")
        else:
            token = hub_token(config)
            folder = _hub_folder(name, model.revision, patterns, token)
        hashes = _file_hashes(folder, patterns)
        key = stable_hash(hashes, model.trust_remote_code, version("transformers"), version("tokenizers"))
        # Decoding drops only the template's markers. Rewards, metrics and users have to see the tokens of an answer.
        tokens = tuple((token, token in (template or "")) for token in model.special_tokens)
        keeps_system_prompt = config.recipes.data.inherit_system_prompt
        if tokens or not keeps_system_prompt:
            key = stable_hash(key, tokens, keeps_system_prompt)
        files = cls(name, folder, key, template, model.trust_remote_code, tokens, keeps_system_prompt)
        return replace(files, image_max_tokens=config.recipes.data.image_max_tokens, hub_token=token)

    def special_token_ids(self) -> list[int]:
        """Return the ids of `model.special_tokens`."""
        return [self.load().backend.token_to_id(token) for token, _ in self.tokens_to_add]

    def resized_vocabulary(self, stored_size: int) -> int:
        """Return the number of embeddings that the model needs. Added tokens take its spare rows first."""
        if max(self.special_token_ids(), default=0) < stored_size:
            return stored_size
        # PEFT's AutoPeftModel resizes the model to the tokenizer's length, so the adapter must have that size too.
        return int(max(self.load().backend.get_vocab_size(), max(self.special_token_ids()) + 1))

    def embedding_size(self) -> int | None:
        """Return the number of token ids that the model has embeddings for, if its config says."""
        stored_size = text_config(self.folder).get("vocab_size") or model_config(self.folder).get("vocab_size")
        return self.resized_vocabulary(stored_size) if stored_size else None

    def _export(self, destination: Path) -> None:
        options: dict[str, Any] = {"trust_remote_code": self.trust_remote_code, "tokens": self.tokens_to_add}
        if "torch" in sys.modules or not find_spec("torch"):
            export_tokenizer(self.folder, destination, **options)
            return
        arguments = [self.folder, destination, json.dumps(options)]
        command = [sys.executable, "-P", "-m", export_tokenizer.__module__, *map(str, arguments)]
        child = subprocess.run(
            command, env=os.environ | {"PYTHONPATH": child_python_path()}, capture_output=True, text=True
        )
        if child.returncode and self.trust_remote_code:  # Its code may need torch.
            export_tokenizer(self.folder, destination, **options)
        elif child.returncode:
            raise Refusal(child.stderr.strip().rpartition("\n")[2])

    def load(self) -> Tokenizer:
        def build(destination: Path) -> None:
            try:
                self._export(destination)
            except Refusal as error:
                raise OutOfReach(f"Cannot load the tokenizer of {self.name}: {error}.") from error

        tokenizer = _load(get_or_build_checked(entry_path("tokenizers", self.files_key), build))
        if self.keeps_system_prompt:
            return tokenizer
        return replace(tokenizer, chat_template=without_system_prompt(tokenizer.chat_template))
