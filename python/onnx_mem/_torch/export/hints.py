"""The hints of a file, as docs/reference/hints.md defines them."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypedDict

if TYPE_CHECKING:
    from typing import Self


@dataclass
class _Stored:
    """JSON in the `metadata_props` of a model or a node. A field that is None by default is left out while it is."""

    KEY: ClassVar[str]

    @classmethod
    def read(cls, owner: Any) -> Self | None:
        return next((cls(**json.loads(each.value)) for each in owner.metadata_props if each.key == cls.KEY), None)

    def write(self, owner: Any) -> None:
        absent = [each.name for each in fields(self) if each.default is None and getattr(self, each.name) is None]
        stored = {key: value for key, value in asdict(self).items() if key not in absent}
        entry = next((each for each in owner.metadata_props if each.key == self.KEY), None)
        (entry or owner.metadata_props.add(key=self.KEY)).value = json.dumps(stored, separators=(",", ":"))


CallHints = TypedDict("CallHints", {"path": str, "class": str, "parent": int, "wrappable": bool, "follows": int})


class CheckpointHints(TypedDict):
    reentrant: bool


@dataclass(kw_only=True)
class ModelHints(_Stored):
    KEY = "onnx_mem.hints"

    version: int = 1
    torch: str
    training: bool
    sizes: dict[str, int] = field(default_factory=dict)
    trained: list[str] = field(default_factory=list)
    frozen: list[str] = field(default_factory=list)
    buffers: list[str] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)
    loss: str | None
    returned: int = 0
    samples: int
    calls: list[CallHints]
    checkpoints: list[CheckpointHints]
    notes: list[str]
    compiled: Literal["default", "cuda-graphs"] | None = None
    pretrained: dict[str, Any] | None = None


@dataclass
class NodeHints(_Stored):
    KEY = "onnx_mem"

    op: str
    call: int | None = None
    loss: bool | None = None
    inplace: bool | None = None
    no_grad: bool | None = None
    autocast: str | None = None
    region: str | None = None
    checkpoint: int | None = None
    type: str | dict[str, str] | None = None
    holds: list[str] | None = None
