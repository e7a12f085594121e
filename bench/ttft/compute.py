"""A model of a GPU's time, fitted to the report's single server and to nothing else."""

import statistics

from ttft.workload import INPUT_TOKENS, REPORTED

_SLOPE, _INTERCEPT = statistics.linear_regression(list(REPORTED), [it[0] / 1000 for it in REPORTED.values()])

#: Assumed, as the report has no figure. With the concurrency it sets how often requests arrive.
TOKEN_SECONDS = 0.020

DESCRIPTION = (
    "GPU compute is a MODEL, fitted to the report's single server: "
    f"{1000 * (_INTERCEPT + _SLOPE):.1f} ms for {INPUT_TOKENS[0]} tokens, spread over the layers, "
    f"after a wait of {1000 * _SLOPE:.2f} ms for each other request."
)


def prefill_seconds(tokens: int) -> float:
    return (_INTERCEPT + _SLOPE) * tokens / INPUT_TOKENS[0]


def queue_seconds(concurrency: float) -> float:
    """No layer is computed in this time, so no transfer can hide in it."""
    return _SLOPE * max(0, concurrency - 1)
