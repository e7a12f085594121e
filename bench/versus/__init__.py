"""Measures kvferry beside Mooncake and NIXL, and beside itself, through Mooncake's Python API."""


class BenchError(Exception):
    """The run cannot go on, or its figures would be worthless."""


def expect(call: str, result: object, wanted: object) -> None:
    if result != wanted:
        raise BenchError(f"{call} returned {result!r:.200}, not {wanted!r:.200}")
