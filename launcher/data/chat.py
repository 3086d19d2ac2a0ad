"""The tokenizer, with the chat template to train and to serve with."""

from dataclasses import dataclass
from typing import Any

from launcher.recipe.schema import Config
from launcher.recipe.secrets import hub_token


@dataclass(frozen=True)
class ChatFormat:
    tokenizer: Any
    stop_token_ids: list[int]


def load_chat_format(config: Config) -> ChatFormat:
    from transformers import AutoTokenizer

    model = config.recipes.model
    tokenizer = AutoTokenizer.from_pretrained(
        model.name_or_path, token=hub_token(config), trust_remote_code=model.trust_remote_code
    )
    return ChatFormat(tokenizer, [tokenizer.eos_token_id])
