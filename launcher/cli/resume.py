"""`hyperlaunch resume RUN [OVERRIDES]`."""

from launcher.api import Run, resume
from launcher.cli.following import diagnosing_submission, see_through
from launcher.cli.submitted import run_parser


def run(arguments: list[str]) -> int:
    options = run_parser("resume").parse_intermixed_args(arguments)
    place = [text for text in options.overrides if text.startswith("base_results_dir=")]
    found = Run.find(options.run, place, options.config_dir)
    with diagnosing_submission():
        resumed = resume(found, options.overrides, config_dir=options.config_dir)
    see_through(resumed)
    return 0
