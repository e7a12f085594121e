"""The shapes of the calls, and the memory that they range over."""

from dataclasses import dataclass, replace

KIB, MIB = 1 << 10, 1 << 20
#: The size of a call that is all overhead.
SMALL = 4 * KIB


@dataclass(frozen=True)
class Shape:
    """One call moves `count` items, each of `parts` pieces of `piece` bytes."""

    count: int
    piece: int
    parts: int = 1

    def __str__(self) -> str:
        piece = f"{self.piece // MIB} MiB" if self.piece >= MIB else f"{self.piece // KIB} KiB"
        values = f"values of {self.parts} " if self.parts > 1 else ""
        return f"{self.count:,} {values}\N{MULTIPLICATION SIGN} {piece}"

    @property
    def size(self) -> int:
        return self.count * self.parts * self.piece

    def shrunk(self, times: int) -> "Shape":
        return replace(self, count=self.count // times)


LARGE_PIECES = Shape(32, MIB)
PAGES = Shape(1024, 32 * KIB)
TINY_PIECES = Shape(1024, 2 * KIB)
PAGED_VALUES = Shape(16, 32 * KIB, parts=64)
SHORT_VALUES = Shape(128, 16 * KIB)


@dataclass(frozen=True)
class Sizes:
    #: Each end's working set, well past a last-level cache.
    span: int = 256 * MIB
    #: A case stops putting at this many bytes, so that nothing is evicted.
    stored: int = 768 * MIB
    #: What the store's node lends.
    pool: int = 4096 * MIB

    def shrunk(self, times: int) -> "Sizes":
        return Sizes(self.span // times, self.stored // times, self.pool // times)


@dataclass(frozen=True)
class Job:
    """What a process needs to know of the run that it is part of."""

    library: str
    place: str
    near: str
    far: str
    seconds: float
    shrink: int
    sizes: Sizes
