"""`hyperlaunch generate RUN [PROMPT]`."""

from launcher.api import Run
from launcher.api.model_tools import generate
from launcher.cli.arguments import RESULTS_DIR_HELP, add_overrides, run_parser, sets_results_dir
from launcher.cli.inference_arguments import add_image_flag
from launcher.support.errors import Refusal


def run(arguments: list[str]) -> None:
    parser = run_parser("generate", overrides_help=None)
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="default: each line of standard input")
    add_overrides(parser, RESULTS_DIR_HELP)
    parser.add_argument("--max-new-tokens", type=int, default=256, metavar="N", help="length limit (default: 256)")
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    parser.add_argument("--base", action="store_true", help="use the model as it was before fine-tuning")
    add_image_flag(parser, "a picture for the prompt")
    options = parser.parse_intermixed_args(arguments)
    words = [] if options.prompt is None else [options.prompt, *options.overrides]
    prompts = [word for word in words if not sets_results_dir(word)]
    if len(prompts) > 1:
        raise Refusal("This command takes one run, one prompt in quotes, and base_results_dir=DIR.")
    found = Run.find(options.run, list(filter(sets_results_dir, words)), options.config_dir)
    prompt = prompts[0] if prompts else None
    generate(
        found.folder,
        prompt,
        options.max_new_tokens,
        options.temperature,
        options.base,
        capture=False,
        images=options.image,
    )
