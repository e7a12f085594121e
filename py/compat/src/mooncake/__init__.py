"""Mooncake's Python API, served by kvferry."""

import logging as _logging
from pathlib import Path as _Path


def _refuse_a_mixed_installation() -> None:
    # Python prefers `store.so` to `store.py`, so the user would run Mooncake and never know.
    here = _Path(__file__).parent
    if any(here.glob("*.so")):
        from kvferry._installation import clash

        if problem := clash(here.parent):
            # The inference engines catch the error, and say only that Mooncake is missing.
            _logging.getLogger(__name__).error("%s", problem)
            raise ImportError(problem)


_refuse_a_mixed_installation()
