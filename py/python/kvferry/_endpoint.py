import abc
from typing import TYPE_CHECKING

from kvferry._errors import InvalidArgumentError

if TYPE_CHECKING:
    from typing_extensions import Self


class Endpoint(abc.ABC):
    """What a store and an engine have in common: a default timeout, and being a context manager."""

    def __init__(self, timeout: float) -> None:
        if not timeout > 0:
            raise InvalidArgumentError(f"a timeout cannot be {timeout} seconds")
        self._timeout = timeout

    @abc.abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> "Self":
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def _limit(self, timeout: float | None) -> float:
        return self._timeout if timeout is None else timeout
