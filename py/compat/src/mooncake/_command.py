"""What the console scripts have in common."""

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator

from kvferry import Error


def say(program: str, message: str) -> None:
    print(f"{program}: {message}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def exit_on_error(program: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        sys.exit(f"{program}: {error}")


def catch_termination() -> Callable[[], object]:
    """Gives a call that waits for SIGTERM or Ctrl-C. Use this before any thread starts."""
    signals = {signal.SIGINT, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    return lambda: signal.sigwait(signals)
