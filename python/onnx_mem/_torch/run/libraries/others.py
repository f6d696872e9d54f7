"""bitsandbytes, ultralytics, Keras and the compilers that look for a GPU."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from ...cuda.device_api import hidden_device
from ...cuda.device_tensors import replace
from ..imports import Imports
from ..recorder import Recorder
from ..request import Refusal

KERAS = (
    "this is a Keras or TensorFlow program, and run follows only PyTorch: "
    "build the model and call onnx_mem.from_keras(model), as docs/guides/keras.md shows"
)
_FUSED_ROWS = 4  # up to these, bitsandbytes multiplies without restoring the weight


def _install_bitsandbytes(imports: Imports, recorder: Recorder) -> None:
    def restored_weight(x: torch.Tensor, _: Any, shape: list[int], *rest: Any) -> int:
        return math.prod(shape) * x.itemsize if math.prod(x.shape[:-1]) > _FUSED_ROWS else 0

    recorder.temporaries["gemm_4bit"] = restored_weight

    @imports.after("bitsandbytes.optim.optimizer")
    def _(module: Any) -> None:
        @replace(module.Optimizer8bit, "get_state_buffer")
        def _(_: Any, optimizer: Any, p: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
            if optimizer.is_paged:
                recorder.note("paged", "A paged optimizer's state is counted on the device, though it can be evicted.")
            return torch.zeros_like(p, dtype=dtype)


def _install_ultralytics(imports: Imports) -> None:
    os.environ["YOLO_AUTOINSTALL"] = "false"

    @imports.after("ultralytics.utils")
    def _(module: Any) -> None:
        module.ONLINE = False  # it sends events, and fetches fonts

    @imports.after("ultralytics.utils.checks")
    def _(module: Any) -> None:
        module.check_amp = lambda *_, **__: True  # it downloads a model, and compares real outputs
        module.check_font = lambda *_, **__: None

    @imports.after("ultralytics.data.build")
    def _(module: Any) -> None:
        """Its loader repeats for ever only to keep its workers."""
        module._RepeatSampler.__iter__ = lambda self: iter(self.sampler)
        module._RepeatSampler.__len__ = lambda self: len(self.sampler)
        module.InfiniteDataLoader.__iter__ = DataLoader.__iter__

    @imports.after("ultralytics.engine.model")
    def _(module: Any) -> None:
        @replace(module.Model, "_load")
        def _(plain: Any, model: Any, weights: Any, task: Any = None) -> None:
            if str(weights).endswith(".pt") and not os.path.exists(weights):
                return model._new(Path(weights).with_suffix(".yaml").name, task)  # type: ignore[no-any-return]
            return plain(model, weights, task)  # type: ignore[no-any-return]


def install_others(imports: Imports, recorder: Recorder) -> None:
    for name in ("bitsandbytes", "triton", "xformers", "torch._inductor.config", "torchao", "deepspeed"):
        imports.around[name] = hidden_device
    _install_bitsandbytes(imports, recorder)
    _install_ultralytics(imports)

    @imports.after("keras", "tf_keras")
    def _(keras: Any) -> None:
        def refuse(*_: Any, **__: Any) -> None:
            raise Refusal(KERAS)

        keras.Model.fit = keras.Model.train_on_batch = refuse
