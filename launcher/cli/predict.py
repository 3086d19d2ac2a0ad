"""`hyperlaunch predict RUN FILE --output FILE`."""

import sys
from contextlib import ExitStack

from launcher.cli.arguments import RESULTS_DIR_HELP, add_overrides, run_parser
from launcher.cli.inference_arguments import add_sampling_flags, parse_and_find_run, sampling_flags
from launcher.cli.progress_bar import ProgressBar
from launcher.cli.signals import on_stop_signals
from launcher.runs.progress import ProgressLine


def run(arguments: list[str]) -> None:
    parser = run_parser("predict", overrides_help=None)
    parser.add_argument("data", metavar="FILE", help="the prompts, in any format that training reads")
    add_overrides(parser, RESULTS_DIR_HELP)
    output_help = "a .jsonl, .json, .csv, .tsv or .parquet file, for the records with a new column, prediction"
    parser.add_argument("--output", "-o", required=True, metavar="FILE", help=output_help)
    parser.add_argument("--column", metavar="NAME", help="the prompts' column (default: as in training)")
    folder_help = "where the pictures' relative paths start (default: as in training, or at FILE's folder)"
    parser.add_argument("--image-folder", metavar="DIR", help=folder_help)
    parser.add_argument("--batch-size", type=int, default=32, metavar="N", help="answers at a time (default: 32)")
    add_sampling_flags(parser)
    options, found = parse_and_find_run(parser, arguments)
    with on_stop_signals(), ExitStack() as stack:
        bar = ProgressBar(sys.stderr) if sys.stderr.isatty() else None

        def show(line: ProgressLine) -> None:  # The bar is up only between the first and the last batch.
            assert bar
            if line.done == 0:
                stack.enter_context(bar)
            bar.show(line)
            if line.done == line.total:
                stack.close()

        path = found.predict(
            options.data,
            options.output,
            column=options.column,
            image_folder=options.image_folder,
            batch_size=options.batch_size,
            on_progress=show if bar else None,
            **sampling_flags(options),
        )
    print(f"The predictions are in {path}")
