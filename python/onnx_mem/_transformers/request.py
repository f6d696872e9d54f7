"""What the program asks of an export. It has parsed the user's sizes, so these are plain numbers."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Request:
    name: str
    tokens: int | None = None  # 0 is the model's typical length, and None any that it can reach
    resolution: tuple[int, ...] = ()
    task: str = ""
    trust_remote_code: bool = False
    batch: int = 0  # if it is set, the export is for just this size
    inputs: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the user's own shapes; "" is the first input

    @property
    def is_exact(self) -> bool:
        return self.batch > 0
