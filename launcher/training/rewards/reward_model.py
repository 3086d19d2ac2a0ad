"""A local reward model as a reward."""

from collections.abc import Sequence
from itertools import count

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from launcher.recipe.schema import Config
from launcher.recipe.schema.techniques.judge import Judge
from launcher.recipe.secrets import hub_token
from launcher.support.errors import Refusal
from launcher.support.logs import warn_once
from launcher.training.generation.episodes import Episode, Group, RewardFailure, Score
from launcher.training.rewards.base import TrainerState

_MAX_BATCH_TOKENS = 8192


class ModelReward:
    """Scores with a sequence classifier. It stays in host memory, and moves to the GPU only while it scores."""

    def __init__(
        self, config: Config, name: str, device: torch.device, dtype: torch.dtype, key: str = Judge.key
    ) -> None:
        hub_options = {"token": hub_token(config), "trust_remote_code": config.recipes.model.trust_remote_code}
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(name, **hub_options)
            self._model, loading_info = AutoModelForSequenceClassification.from_pretrained(
                name, dtype=dtype, output_loading_info=True, **hub_options
            )
        except (OSError, ValueError) as error:
            raise Refusal(f"{key}.reward_model: cannot load {name}: {error}") from error
        if loading_info["missing_keys"] or self._model.config.num_labels != 1:
            raise Refusal(
                f"{key}.reward_model: {name} is no trained sequence classifier with one output. Name a reward model."
            )
        self._device = device
        self._pad_id = getattr(self._model.config.get_text_config(), "pad_token_id", None)
        positions = getattr(self._model.config, "max_position_embeddings", None)
        self._max_tokens = min(filter(None, (positions, self._tokenizer.model_max_length)))

    def _tokenize(self, episode: Episode) -> dict[str, torch.Tensor]:
        if episode.prompt.image_digests:
            warn_once("The reward model reads only text, so it gets <image> in the place of each picture.")
        turns = episode.prompt.readable_turns
        if self._tokenizer.chat_template:
            inputs = self._tokenizer.apply_chat_template([*turns, *episode.turns], return_tensors="pt")
        else:
            prompt = "\n\n".join(turn["content"] for turn in turns)
            inputs = self._tokenizer(prompt, episode.turns[-1]["content"], return_tensors="pt")
        conversation = {name: values[0] for name, values in inputs.items()}
        return conversation | {"attention_mask": torch.ones_like(conversation["input_ids"])}

    def _score_batch(self, conversations: list[dict[str, torch.Tensor]]) -> list[float]:
        """Score conversations in one forward pass, padded on the right so that their positions stay as they are."""
        pad_id = self._pad_id
        if pad_id is None:  # A decoder reads its score at the last token that is not the pad token.
            last_ids = {int(each["input_ids"][-1]) for each in conversations}
            pad_id = self._model.config.get_text_config().pad_token_id = next(i for i in count() if i not in last_ids)
        batch = {}
        for name in conversations[0]:
            rows = [each[name] for each in conversations]
            padded = pad_sequence(rows, batch_first=True, padding_value=pad_id if name == "input_ids" else 0)
            batch[name] = padded.to(self._device)
        return self._model(**batch).logits[:, 0].tolist()

    def _score_group(self, group: Group) -> list[Score]:
        """Score a group in batches of its own, so that the number of ranks does not change their rounding."""
        conversations = [self._tokenize(episode) for episode in group]
        readable = [each for each in conversations if len(each["input_ids"]) <= self._max_tokens]
        longest = max((len(each["input_ids"]) for each in readable), default=1)
        size = max(1, _MAX_BATCH_TOKENS // longest)
        batches = (readable[start : start + size] for start in range(0, len(readable), size))
        scores = (score for batch in batches for score in self._score_batch(batch))
        too_long = RewardFailure(
            f"the conversation is longer than the {self._max_tokens} tokens that the reward model reads"
        )
        return [next(scores) if len(each["input_ids"]) <= self._max_tokens else too_long for each in conversations]

    def score(self, groups: Sequence[Group], state: TrainerState) -> list[Score]:
        self._model.to(self._device)
        with torch.no_grad():
            scores = [score for group in groups for score in self._score_group(group)]
        self._model.to("cpu")
        return scores
