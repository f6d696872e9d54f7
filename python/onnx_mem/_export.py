"""Exports a PyTorch model and analyzes the export."""

from __future__ import annotations

import contextlib
import json
import random
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ._commands import run_in, scratch_file
from ._flags import Option
from ._results import Report

if TYPE_CHECKING:
    import torch


@contextlib.contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Puts the model in eval mode, then restores all that running it may change. A copy would double its memory."""
    import torch

    modes = [(module, module.training, dict(module._buffers)) for module in model.modules()]
    contents = [(buffer, buffer.clone()) for buffer in model.buffers() if not buffer.is_meta]
    python_state = random.getstate()
    # Naming the devices keeps fork_rng from starting CUDA on all of them.
    gpus = {tensor.device.index for tensor in (*model.parameters(), *model.buffers()) if tensor.is_cuda}
    try:
        with torch.random.fork_rng(devices=gpus):
            model.eval()
            yield
    finally:
        random.setstate(python_state)
        for module, training, buffers in modes:
            module.training = training
            module._buffers.clear()
            module._buffers.update(buffers)
        for buffer, content in contents:
            # Through .data, so that a backward pass that is still to come does not see a modified tensor.
            buffer.data.copy_(content)


def from_torch(
    model: torch.nn.Module,
    example: torch.Tensor | tuple[Any, ...] | Mapping[str, Any],
    /,
    *,
    export: Mapping[str, Any] | None = None,
    **options: Option,
) -> Report:
    """Exports `model` to a temporary file and analyzes it, leaving the model as it was.

    `example` is the model's argument, a tuple of its arguments, or a mapping of its keyword arguments. The model runs
    once on it, so keep it small and give the real size with `batch=` or `input=`. `export` holds further arguments of
    `torch.onnx.export`, and `options` are those of `analyze`.
    """
    import torch

    arguments = () if isinstance(example, Mapping) else example if isinstance(example, tuple) else (example,)
    settings: dict[str, Any] = {
        "kwargs": dict(example) if isinstance(example, Mapping) else None,
        # Several times quicker than the dynamo exporter, and it does not need onnxscript.
        "dynamo": False,
        # Otherwise weights with equal values are merged, and in an untrained model many are equal.
        "keep_initializers_as_inputs": True,
        "verbose": False,
        **(export or {}),
    }
    with tempfile.TemporaryDirectory(prefix="onnx-mem-") as folder:
        path = scratch_file(folder, type(model).__name__)
        # Without gradients, nn.MultiheadAttention takes a path that cannot be exported.
        with _evaluating(model), torch.enable_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            warnings.simplefilter("ignore", torch.jit.TracerWarning)  # type: ignore[attr-defined, unused-ignore]
            torch.onnx.export(model, arguments, str(path), **settings)
        return Report(json.loads(run_in(folder, ["--format=json"], [path], options)))
