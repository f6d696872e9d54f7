"""The reference training step, with a rematerialization plan applied through the onnx_mem package."""

import contextlib
import copy
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from cuda_autocast import _CudaPolicy
from harness import ROOT, Json
from live_storages import Peak
from recipes import Recipe
from reference_step import measure
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

sys.path.insert(0, str(ROOT / "python"))
from onnx_mem import apply_plan


def _attention_flops(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any) -> int:
    return 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


# PyTorch's own formulas cover products and convolutions, but attention only in its CUDA kernels.
FORMULAS = flop_registry | {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops}


class _Flops(TorchDispatchMode):
    """Counts what the forward pass computes, and what checkpoints really compute again: they stop early if they can."""

    def __init__(self) -> None:
        super().__init__()
        self.forward = 0
        self.recomputed = 0
        self._recomputing = False

    @contextlib.contextmanager
    def recomputation(self) -> Iterator[None]:
        self._recomputing = True
        try:
            # checkpoint restores autocast, but knows nothing of the mode that makes it behave as on CUDA.
            with _CudaPolicy():
                yield
        finally:
            self._recomputing = False

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        returned = func(*args, **(kwargs or {}))
        if formula := FORMULAS.get(func.overloadpacket):
            flops = formula(*args, **(kwargs or {}), out_val=returned)
            if self._recomputing:
                self.recomputed += flops
            elif torch._C._current_graph_task_id() < 0:
                self.forward += flops
        return returned


@dataclass(frozen=True)
class Outcome:
    peak: Peak
    recompute_fraction: float


def run_plan(model: nn.Module, plan: Json, shape: Sequence[int], precision: str, *, tokens: bool) -> Outcome:
    flops = _Flops()
    with apply_plan(model, plan, context_fn=lambda: (contextlib.nullcontext(), flops.recomputation())), flops:
        peak = measure(model, shape, Recipe(precision), tokens=tokens).peak
    return Outcome(peak, flops.recomputed / flops.forward)


def _gradients(model: nn.Module, batch: torch.Tensor) -> list[torch.Tensor]:
    trainee = copy.deepcopy(model).train()
    torch.manual_seed(0)
    trainee(batch).square().mean().backward()
    return [weight.grad for weight in trainee.parameters()]


def gradients_are_equal(model: nn.Module, plan: Json, shape: Sequence[int], *, tokens: bool) -> bool:
    """Bit for bit, on real data."""
    batch = torch.randint(100, tuple(shape)) if tokens else torch.randn(tuple(shape))
    expected = _gradients(model, batch)
    with apply_plan(model, plan):
        return all(map(torch.equal, _gradients(model, batch), expected))
