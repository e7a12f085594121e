import enum
from dataclasses import dataclass, field

from kvferry._types import Pin


class SoftPinAction(enum.IntEnum):
    PRESERVE = 0
    ENABLE = 1
    DISABLE = 2


@dataclass(slots=True)
class ReplicateConfig:
    """How a put places and pins its values."""

    replica_num: int = 1
    with_soft_pin: bool = False
    soft_pin_action: SoftPinAction = SoftPinAction.PRESERVE
    with_hard_pin: bool = False
    preferred_segment: str = ""
    preferred_segments: list[str] = field(default_factory=list)
    #: A batch stays on few nodes in any case.
    prefer_alloc_in_same_node: bool = False


def pin_of(config: ReplicateConfig) -> Pin:
    if config.with_hard_pin:
        return "hard"
    return "soft" if config.with_soft_pin or config.soft_pin_action == SoftPinAction.ENABLE else None


def preferred_by(config: ReplicateConfig) -> list[str]:
    return [name for name in (config.preferred_segment, *config.preferred_segments) if name]
