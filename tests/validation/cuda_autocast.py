"""CUDA's float16 autocast, reproduced on the CPU, whose own autocast treats some operators differently."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

# The differences between the two lists in aten/src/ATen/autocast_mode.h and autocast_mode.cpp of PyTorch 2.10.
FLOAT32_ON_CUDA = {
    *("layer_norm", "group_norm", "norm", "linalg_vector_norm", "softmax", "log_softmax", "logsumexp", "softplus"),
    *("sum", "cumsum", "cumprod", "exp", "expm1", "log", "log1p", "pow", "__pow__", "rsqrt", "reciprocal"),
    "interpolate",
}
FLOAT16_ON_CUDA = {"einsum", "lstm", "gru"}
FLOAT32_ON_CPU_ONLY = {"max_pool3d", "avg_pool3d", "adaptive_avg_pool3d", "adaptive_max_pool3d", "pad"}


def _convert(arguments: Any, source: torch.dtype, target: torch.dtype) -> Any:
    return tree_map_only(
        torch.Tensor, lambda tensor: tensor.to(target) if tensor.dtype == source else tensor, arguments
    )


class _CudaPolicy(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if not torch.is_autocast_enabled("cpu"):
            return func(*args, **kwargs)
        if name in FLOAT32_ON_CPU_ONLY:
            with torch.autocast("cpu", enabled=False):
                return func(*args, **kwargs)
        if name in FLOAT32_ON_CUDA:
            args = _convert(args, torch.float16, torch.float32)
        elif name in FLOAT16_ON_CUDA:
            args = _convert(args, torch.float32, torch.float16)
        return func(*args, **kwargs)


@contextlib.contextmanager
def cuda_autocast() -> Iterator[None]:
    with torch.autocast("cpu", dtype=torch.float16), _CudaPolicy():
        yield
