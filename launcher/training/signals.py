"""The signals that ask a job to save and stop."""

import signal
from collections.abc import Callable

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


def on_stop_signal(action: Callable[[], object]) -> None:
    """Only the first counts: Ctrl-C and schedulers each send several, and a later one must not cut a save short."""

    def handle(*_: object) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: None)
        action()

    for number in STOP_SIGNALS:
        signal.signal(number, handle)
