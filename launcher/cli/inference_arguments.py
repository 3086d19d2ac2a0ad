"""What `chat`, `predict` and `serve` share: their sampling flags, and finding the run."""

import argparse
from typing import Any

from launcher.api import Run
from launcher.cli.arguments import require_only_results_dir, sets_results_dir
from launcher.runs.inference import DEFAULT_MAX_NEW_TOKENS


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    limit_help = "the longest answer (default: %(default)s)"
    parser.add_argument("--max-new-tokens", type=int, default=DEFAULT_MAX_NEW_TOKENS, metavar="N", help=limit_help)
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    parser.add_argument("--top-p", type=float, default=1.0, metavar="P", help="nucleus sampling (default: 1)")
    parser.add_argument("--seed", type=int, metavar="N", help="the random seed, for a temperature above 0")


def add_image_flag(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument("--image", action="append", default=[], metavar="FILE", help=f"{what}; repeat it for several")


def sampling_flags(options: argparse.Namespace) -> dict[str, Any]:
    values = {name: getattr(options, name) for name in ("max_new_tokens", "temperature", "top_p", "seed")}
    return {name: value for name, value in values.items() if value is not None}


def parse_and_find_run(parser: argparse.ArgumentParser, arguments: list[str]) -> tuple[argparse.Namespace, Run]:
    """Parse a command line that may have `base_results_dir=` at any place, and find the run that it names."""
    options = parser.parse_intermixed_args([each for each in arguments if not sets_results_dir(each)])
    require_only_results_dir(options.overrides)
    return options, Run.find(options.run, list(filter(sets_results_dir, arguments)), options.config_dir)
