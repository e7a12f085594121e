from dataclasses import dataclass


@dataclass
class Answer:
    """What the tests compare of a completion. vLLM's interpreter makes these too."""

    tokens: list
    logprobs: list
    #: The prompt's tokens that vLLM did not compute.
    cached: int
    params: dict | None
