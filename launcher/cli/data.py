"""`hyperlaunch data`: tokenize the data, and show its counts, its lengths and one example with its loss mask."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from launcher.api.run_models import without_unwritten_models
from launcher.cli.arguments import add_overrides, command_parser
from launcher.cli.output import print_json, print_text
from launcher.data.lookups import remember_lookups
from launcher.recipe.compose import Arguments, load
from launcher.recipe.composition.overrides import Override
from launcher.recipe.schema.base import exists
from launcher.support.errors import Refusal
from launcher.support.logs import redact
from launcher.support.text import escape_control_characters, shorten

if TYPE_CHECKING:
    from rich.text import Text

_TRAIN = "recipes.data.train"
_BAR_COLUMNS = 40
_THUMBNAIL_COLUMNS = 32
_SHOWN_LABELS = 20
_SHOWN_CHARACTERS = 1200  # Of one part of a sample.


def _print_counts(report: dict[str, Any]) -> None:
    files = report["files"]
    rows = {
        "Files": ", ".join(files[:3]) + (f" and {len(files) - 3:,} more" if len(files) > 3 else ""),
        "Format": report["format"],
        "Records": f"{report['records']:,}",
        "Examples": f"{report['examples']:,}",
        "Dropped": f"{report['dropped']:,}",
        "Truncated": f"{report['truncated']:,}",
        "Duplicates": f"{report['duplicates']:,}",
        "Tokens": "{tokens:,}, of which {trained_tokens:,} trained".format(**report),
    }
    if report["lost_trained_tokens"]:
        rows["Tokens"] += f"; {report['lost_trained_tokens']:,} more would be trained but for max_length"
    if "images" in report:
        from launcher.data.dataset.report import describe_images

        rows["Images"] = describe_images(report["images"])
    if validation := report["validation"]:
        line = "{examples:,} examples; overlap with training: {overlap:,} whole, {prompt_overlap:,} by prompt"
        rows["Validation"] = line.format(**validation)
    for name, value in rows.items():
        print(f"{name:<12}{value}")


def _print_sources(sources: list[dict[str, Any]]) -> None:
    from launcher.data.dataset.report import describe_source

    print("\nSources")
    for source in sources:
        print(f"  {source['source']}: {describe_source(source)}")


def _print_labels(counts: dict[str, int]) -> None:
    """Print the classes, which come most frequent first. Of many, the rarest is shown too."""
    print(f"\nLabels ({len(counts):,})")
    total = sum(counts.values())
    lines = [
        f"{count:>8,} {count / total:>6.1%}  {escape_control_characters(' '.join(label.split())[:80])}"
        for label, count in counts.items()
    ]
    if len(lines) > _SHOWN_LABELS + 1:
        lines[_SHOWN_LABELS - 1 : -1] = [f"{'...':>8} {len(lines) - _SHOWN_LABELS:,} more; --json lists all"]
    print("\n".join(lines))


def _print_histogram(bars: list[dict[str, int]]) -> None:
    print("\nLength in tokens")
    highest = max(bar["examples"] for bar in bars)
    for bar in bars:
        drawn = "#" * math.ceil(bar["examples"] * _BAR_COLUMNS / highest)
        print(f"{bar['from']:>8,} - {bar['to']:<7,} {drawn:<{_BAR_COLUMNS}} {bar['examples']:,}")


def _thumbnail_lines(url: str) -> Iterator["Text"]:
    """Draw a picture with half blocks, each of which shows two pixels."""
    from rich.text import Text

    from launcher.data.images.thumbnails import open_thumbnail

    image = open_thumbnail(url)
    image.thumbnail((_THUMBNAIL_COLUMNS, _THUMBNAIL_COLUMNS))
    pixels = image.tobytes()
    colors = [f"#{pixels[at : at + 3].hex()}" for at in range(0, len(pixels), 3)]
    rows = [colors[at : at + image.width] for at in range(0, len(colors), image.width)]
    for upper, lower in zip(rows[::2], [*rows[1::2], rows[-1]], strict=False):
        yield Text.assemble(*(("\N{UPPER HALF BLOCK}", f"{a} on {b}") for a, b in zip(upper, lower, strict=True)))


def _print_sample(sample: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.text import Text

    console = Console(soft_wrap=True)
    has_color = console.color_system is not None and not console.no_color
    sides = {", chosen": sample, ", rejected": sample["rejected"]} if "rejected" in sample else {"": sample}
    for name, side in sides.items():
        print(f"\n{sample['origin']}{name}. Trained tokens are {'green' if has_color else 'in [[ ]]'}:")
        text = Text()
        for part in side["parts"]:
            shown = escape_control_characters(shorten(part["text"], _SHOWN_CHARACTERS))
            if part["trained"]:
                text.append(shown if has_color else f"[[{shown}]]", "green")
            else:
                text.append(shown, "dim")
        console.print(text)
    for number, image in enumerate(sample.get("images", []), 1):
        print("\nPicture {}: {width:,} x {height:,} pixels, {tokens:,} tokens".format(number, **image))
        if has_color and console.encoding.startswith("utf"):
            console.print(*_thumbnail_lines(image["thumbnail"]), sep="\n")


def _is_source(argument: str) -> bool:
    """Tell whether an argument is a data source. A path may hold a `=`, as in `year=2025/a.parquet`."""
    before, equals, _ = argument.partition("=")
    if argument.endswith((".yaml", ".yml")) or (argument.startswith("~") and "/" not in before):  # A recipe, or `~KEY`.
        return False
    return not equals or "://" in before or exists(argument)


def _with_sources_as_override(arguments: list[str]) -> Arguments:
    sources = list(filter(_is_source, arguments))
    overrides = [argument for argument in arguments if argument not in sources]
    if not sources:
        return overrides
    if any(override.lstrip("+").startswith(f"{_TRAIN}=") for override in overrides):
        raise Refusal(f"The training data is given twice: as {redact(sources[0])}, and as {_TRAIN}. Remove one.")
    return [*overrides, Override(_TRAIN, sources if len(sources) > 1 else sources[0])]


@remember_lookups()
def run(arguments: list[str]) -> None:
    parser = command_parser("data", json_flag=True)
    add_overrides(parser, "data files, which stand for recipes.data.train, and overrides such as model=smollm2_135m")
    options = parser.parse_intermixed_args(arguments)
    config = without_unwritten_models(load(_with_sources_as_override(options.overrides), config_dir=options.config_dir))

    from launcher.data.prepare import examine
    from launcher.data.tokenization.tokenizer import TokenizerFiles

    report = examine(config).to_json(TokenizerFiles.of(config).load())
    if options.json:
        print_json(report)
        return
    _print_counts(report)
    if report["sources"]:
        _print_sources(report["sources"])
    if report["labels"]:
        _print_labels(report["labels"])
    _print_histogram(report["histogram"])
    _print_sample(report["samples"][0])
    print_text("\n".join(["", *report["notes"], *(f"warning: {warning}" for warning in report["warnings"])]))
