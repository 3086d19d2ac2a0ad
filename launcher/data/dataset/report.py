"""The report on tokenized data: counts, lengths, duplicates, overlap with the validation data, and samples."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.data.dataset.mixing import MixedSource
from launcher.data.dataset.splits import Split
from launcher.data.examples import Example, ImageProfile, ImageSpan, TokenSequence
from launcher.data.formats.stats import NoteKind
from launcher.data.images.store import image_size
from launcher.data.images.thumbnails import thumbnail_url
from launcher.data.tokenization.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_SAMPLES = 3
_MAX_SAMPLE_TOKENS = 2**18
_TOKENS_AT_EACH_END = 2**12
_HISTOGRAM_BARS = 10
_THUMBNAILS = 8  # Of one sample.


def _histogram(lengths: NDArray[np.int64]) -> list[dict[str, int]]:
    shortest, longest = int(lengths.min()), int(lengths.max())
    width = (longest - shortest) // _HISTOGRAM_BARS + 1
    counts = np.bincount((lengths - shortest) // width)
    return [
        {"from": shortest + bar * width, "to": min(longest, shortest + (bar + 1) * width - 1), "examples": int(count)}
        for bar, count in enumerate(counts)
    ]


def _decode(sequence: TokenSequence, start: int, end: int, tokenizer: Tokenizer) -> str:
    """Decode a range of a sequence's tokens, with a few words in the place of each picture's."""
    text = ""
    for span in sequence.images:
        if start <= span.start and span.stop <= end:
            text += tokenizer.decode(sequence.ids[start : span.start].tolist())
            text += f"[picture: {span.stop - span.start:,} tokens]"
            start = span.stop
    return text + tokenizer.decode(sequence.ids[start:end].tolist())


def _describe_image(span: ImageSpan) -> dict[str, Any]:
    width, height = image_size(span.digest)
    return {"width": width, "height": height, "tokens": span.stop - span.start, "thumbnail": thumbnail_url(span.digest)}


def _decode_parts(sequence: TokenSequence, start: int, end: int, tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """Decode a range of tokens, and split its text into parts wherever the loss mask changes."""
    text = _decode(sequence, start, end, tokenizer)
    edges = [start, *np.flatnonzero(np.diff(sequence.loss_mask[start:end])) + start + 1, end]
    parts = []
    position = 0
    for before, (first, stop) in zip([start, *edges], pairwise(edges), strict=False):
        # Decoded without the part before it, a part may lose its leading space.
        length = len(_decode(sequence, before, stop, tokenizer)) - len(_decode(sequence, before, first, tokenizer))
        parts.append({"text": text[position : position + length], "trained": bool(sequence.loss_mask[first])})
        position += length
    return parts


def _decode_sequence(sequence: TokenSequence, tokenizer: Tokenizer) -> dict[str, Any]:
    """Decode a sequence into its text and its parts. Of a very long one, the middle is left out."""
    length = len(sequence.ids)
    if length <= _MAX_SAMPLE_TOKENS:
        parts = _decode_parts(sequence, 0, length, tokenizer)
    else:
        parts = [
            *_decode_parts(sequence, 0, _TOKENS_AT_EACH_END, tokenizer),
            {"text": f"[{length - 2 * _TOKENS_AT_EACH_END:,} tokens are not shown]", "trained": False},
            *_decode_parts(sequence, length - _TOKENS_AT_EACH_END, length, tokenizer),
        ]
    return {
        "text": "".join(part["text"] for part in parts),
        "trained_text": "".join(part["text"] for part in parts if part["trained"]),
        "parts": parts,
    }


def _decode_example(example: Example, tokenizer: Tokenizer) -> dict[str, Any]:
    sample = {"origin": example.origin, **_decode_sequence(example.sequences[0], tokenizer)}
    if len(example.sequences) > 1:
        sample["rejected"] = _decode_sequence(example.sequences[1], tokenizer)
    if spans := list(dict.fromkeys(span for sequence in example.sequences for span in sequence.images)):
        sample["images"] = list(map(_describe_image, spans[:_THUMBNAILS]))
    return sample


def _sample_indices(split: Split) -> list[int]:
    """Return the first examples. If the data has pictures, the first example that has one comes first."""
    with_image = split.examples.image_table["example"][:1].tolist()
    return list(dict.fromkeys([*with_image, *range(min(_SAMPLES, len(split.examples)))]))[:_SAMPLES]


def describe_images(images: dict[str, int]) -> str:
    """Describe the report's `images` in one line."""
    line = "{count:,} ({distinct:,} distinct) in {examples:,} examples; {tokens:,} tokens, at most {max_tokens:,} each"
    return line.format(**images)


def _counts(split: Split) -> dict[str, Any]:
    images = ImageProfile.of(split.examples)
    return {
        "records": split.stats.records or len(split.examples),
        "examples": len(split.examples),
        "dropped": split.stats.dropped,
        "truncated": split.stats.truncated,
        "tokens": int(split.examples.lengths.sum()),
        "trained_tokens": int(split.examples.label_counts.sum()),
        "lost_trained_tokens": split.stats.lost_labels,
        **({"images": asdict(images)} if images else {}),
    }


def _prompt_columns(split: Split) -> dict[str, list[str]]:
    """Return, for each part of the model's input, the columns that held it. `predict` reads the same ones."""
    columns: dict[str, list[str]] = {}
    for part, name in dict.fromkeys(map(tuple, split.stats.prompt_columns)):
        columns.setdefault(part, []).append(name)
    return columns


def describe_source(source: dict[str, Any]) -> str:
    """Describe an entry of the report's `sources` in one line."""
    line = "{examples:,} examples x {repeats:.2f} = {examples_per_epoch:,} per epoch ({share:.1%})"
    return line.format(**source)


def _digests(split: Split, column: str) -> NDArray[np.uint64]:
    """Return the digests to compare. Raw text is compared by document, unless `val_fraction` split it by example."""
    by_document = set(split.stats.formats) == {"text"} and split.examples.rows is None
    return np.asarray(split.examples.documents) if by_document else split.examples.column(column)


@dataclass(frozen=True)
class DataReport:
    """The tokenized training and validation data, and what the user should know about them."""

    train: Split  # An epoch's examples, with those that `data.weights` repeats.
    val: Split | None = None
    sources: Sequence[MixedSource] = ()  # Only with `data.weights`.
    before_mixing: Split | None = None
    image_max_tokens: int | None = None  # Of a job that trains.

    @property
    def format(self) -> str:
        return "+".join(self.train.stats.formats)

    @property
    def duplicates(self) -> int:
        ordered = np.sort(_digests(self.before_mixing or self.train, "digest"))
        return int(np.count_nonzero(ordered[1:] == ordered[:-1]))

    def overlap(self, *, by_prompt: bool = False) -> int:
        """Count the validation examples that the training data has too, in full or by their prompt."""
        if not self.val:
            return 0
        column = "prompt_digest" if by_prompt else "digest"
        train = np.sort(_digests(self.before_mixing or self.train, column))
        val = _digests(self.val, column)
        return int(np.count_nonzero(np.searchsorted(train, val, "right") > np.searchsorted(train, val)))

    def _messages(self, *, detected: bool) -> list[str]:
        notes = [("", note) for note in self.train.notes]
        if self.val:
            notes += [("Validation: ", note) for note in self.val.notes]
        return [prefix + note.message for prefix, note in notes if (note.kind == NoteKind.DETECTED) == detected]

    @property
    def notes(self) -> list[str]:
        """Remarks on how the data was read. Unlike the warnings, they ask for no change."""
        return self._messages(detected=True)

    @property
    def warnings(self) -> list[str]:
        lines = self._messages(detected=False)
        if self.image_max_tokens and self.train.fraction_read == 1 and not len(self.train.examples.image_table):
            lines.append("recipes.data.image_max_tokens is set, and the training data has no pictures.")
        if duplicates := self.duplicates:
            lines.append(f"{duplicates:,} training example(s) repeat an earlier one, and are kept.")
        if same_prompt := self.overlap(by_prompt=True):
            lines.append(
                f"{same_prompt:,} validation example(s) have a prompt that is trained on, {self.overlap():,} with the "
                "same answer, so the validation loss will look better than it is."
            )
        return lines

    def require_nothing_left_out(self) -> None:
        for split in filter(None, (self.train, self.val)):
            split.stats.require_nothing_left_out(split.listing.files)

    def log(self) -> None:
        line = "{records:,} records, {examples:,} examples, {tokens:,} tokens ({trained_tokens:,} trained), "
        line = (line + "{dropped:,} dropped, {truncated:,} truncated").format(**_counts(self.train))
        if self.val:
            line += f", {len(self.val.examples):,} validation examples"
        scope = f" in a sample of {self.train.fraction_read:.1%}" if self.train.fraction_read < 1 else ""
        logger.info("Data (%s)%s: %s", self.format, scope, line)
        if images := ImageProfile.of(self.train.examples):
            logger.info("Images%s: %s", scope, describe_images(asdict(images)))
        for source in self.sources:
            logger.info("  %s: %s", source.source, describe_source(asdict(source)))
        for note in self.notes:
            logger.info("%s", note)
        for warning in self.warnings:
            logger.warning("%s", warning)

    def to_json(self, tokenizer: Tokenizer) -> dict[str, Any]:
        examples = self.train.examples
        overlap = {"overlap": self.overlap(), "prompt_overlap": self.overlap(by_prompt=True)}
        return {
            "format": self.format,
            **_counts(self.train),
            "duplicates": self.duplicates,
            "validation": _counts(self.val) | overlap if self.val else None,
            "files": [file.name for file in self.train.listing.files],
            "prompt_columns": _prompt_columns(self.train),
            "sources": [asdict(source) for source in self.sources],
            "labels": dict(self.train.stats.labels.most_common()),
            "histogram": _histogram(examples.lengths),
            "notes": self.notes,
            "warnings": self.warnings,
            "samples": [_decode_example(examples[index], tokenizer) for index in _sample_indices(self.train)],
        }
