"""Follows every tensor storage that PyTorch's dispatcher hands out, to find the peak and what is alive there."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


@dataclass(frozen=True)
class Storage:
    phase: str
    origin: str
    dtype: str
    shape: tuple[int, ...]
    size: int


@dataclass(frozen=True)
class Peak:
    size: int = 0
    phase: str = ""
    operator: str = ""
    storages: tuple[Storage, ...] = ()


class LiveStorages(TorchDispatchMode):
    """A storage counts once, however many views it has, until Python and autograd have both let go of it."""

    def __init__(self) -> None:
        super().__init__()
        self.phase = "set-up"
        self.operators: set[str] = set()
        self.total = 0
        self.peak = Peak()
        self._alive: dict[int, Storage] = {}

    def adopt(self, origin: str, values: Iterable[object]) -> None:
        for tensor in values:
            if not isinstance(tensor, torch.Tensor):
                continue
            storage = tensor.untyped_storage()
            # Fake tensors have no data pointer, but the storage object's address is just as unique.
            address = storage._cdata
            if address not in self._alive:
                dtype = str(tensor.dtype).removeprefix("torch.")
                self._alive[address] = Storage(self.phase, origin, dtype, tuple(tensor.shape), storage.nbytes())
                self.total += storage.nbytes()
                weakref.finalize(storage, self._forget, address)
        if self.total > self.peak.size:
            self.peak = Peak(self.total, self.phase, origin, tuple(self._alive.values()))

    def restart_peak(self) -> None:
        self.peak = Peak()

    def _forget(self, address: int) -> None:
        self.total -= self._alive.pop(address).size

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        returned = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        self.operators.add(name)
        self.adopt(name, tree_leaves(returned))
        return returned
