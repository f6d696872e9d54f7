"""Builds PyTorch models with random weights, and exports them with either of PyTorch's exporters."""

import logging
import runpy
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnx
import timm
import torch
import torchvision
from harness import ROOT
from torch import nn

# The samples' script has to stand alone, so the shared steps live there.
_samples = runpy.run_path(str(ROOT / "samples" / "export.py"))
save_weightless: Callable[[onnx.ModelProto, Path], None] = _samples["save_weightless"]
_imitate_training: Callable[[nn.Module], nn.Module] = _samples["imitate_training"]

Builder = Callable[[], nn.Module]
Axes = dict[int, str]

torch.set_num_threads(1)
warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
torch._C._jit_set_onnx_log_enabled(False)  # or a failed export prints its whole graph


class Adapter(nn.Module):
    """Gives a model a signature of plain tensors."""

    def __init__(self, model: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model
        self.call = call

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.call(self.model, *inputs)


def from_timm(name: str, **settings: Any) -> Builder:
    return lambda: timm.create_model(name, **settings)


def from_torchvision(name: str, **settings: Any) -> Builder:
    return lambda: torchvision.models.get_model(name, weights=None, **settings)


def from_transformers(class_name: str, **settings: Any) -> Builder:
    def build() -> nn.Module:
        import transformers  # takes many seconds, and most callers never need it

        model_class = getattr(transformers, class_name)
        return model_class(model_class.config_class(**settings))

    return build


def adapted(builder: Builder, call: Callable[..., Any]) -> Builder:
    return lambda: Adapter(builder(), call)


def logits_of(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
    return model(x).logits


def instantiate(builder: Builder) -> nn.Module:
    torch.manual_seed(0)
    return _imitate_training(builder().eval())


def export(
    model: nn.Module,
    inputs: dict[str, torch.Tensor],
    *,
    dynamo: bool = False,
    axes: dict[str, Axes] | None = None,
    outputs: Sequence[str] | None = ("output",),
) -> onnx.ModelProto:
    """The model with its weights, as the exporter writes it by default. `axes` names the dynamic dimensions."""
    settings: dict[str, Any] = {"opset_version": 20 if dynamo else 17}
    if axes and dynamo:
        shapes = tuple(axes.get(name) for name in inputs)
        settings["dynamic_shapes"] = (shapes,) if isinstance(model, Adapter) else shapes
    elif axes:
        settings["dynamic_axes"] = axes
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "model.onnx"
        # Gradients stay enabled: without them nn.MultiheadAttention takes a path that cannot be exported.
        torch.onnx.export(
            model,
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=list(outputs) if outputs else None,
            dynamo=dynamo,
            verbose=False,
            **settings,
        )
        return onnx.load(path)
