"""How an architecture is exported at a fixed size, dynamic, and again at the size that it is judged at."""

import json
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch
from torch_export import Builder, export, instantiate

Size = dict[str, int]
Layout = dict[str, tuple[int | str, ...]]  # input name -> dimensions; a string is a key of a Size


@dataclass(frozen=True)
class Exports:
    fixed: onnx.ModelProto
    dynamic: onnx.ModelProto
    again: onnx.ModelProto


@dataclass(frozen=True, kw_only=True)
class Architecture:
    layout: Layout
    exported: Size
    target: Size
    # Dimensions that the model is built for, as a position table is. They stay fixed in the dynamic export.
    built_in: tuple[str, ...] = ()

    def dynamic_target(self) -> Size:
        return self.target | {name: self.exported[name] for name in self.built_in}

    def dynamic_axes(self) -> dict[str, dict[int, str]]:
        varying = {name for name, length in self.dynamic_target().items() if length != self.exported[name]}
        return {name: {i: dim for i, dim in enumerate(dims) if dim in varying} for name, dims in self.layout.items()}

    def feed(self, size: Size) -> dict[str, np.ndarray]:
        random = np.random.default_rng(0)
        feed = {}
        for name, dims in self.layout.items():
            shape = [size[dim] if isinstance(dim, str) else dim for dim in dims]
            integral = name.endswith(("_ids", "_mask"))
            feed[name] = np.ones(shape, np.int64) if integral else random.random(shape, np.float32)
        return feed

    def export_all(self, keras_python: Path) -> Exports:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class TorchArchitecture(Architecture):
    builder_for: Callable[[Size], Builder]
    dynamo: bool = False

    def export_all(self, keras_python: Path) -> Exports:
        def at(model: torch.nn.Module, size: Size, axes: dict | None = None) -> onnx.ModelProto:
            inputs = {name: torch.from_numpy(array) for name, array in self.feed(size).items()}
            return export(model, inputs, dynamo=self.dynamo, axes=axes, outputs=None)

        model = instantiate(self.builder_for(self.exported))
        resized = instantiate(self.builder_for(self.target)) if self.built_in else model
        # torch.export treats a dimension of 1 as a constant, even where it is asked to keep it dynamic.
        example = self.exported | {"batch": 2} if self.dynamo else self.exported
        return Exports(at(model, self.exported), at(model, example, self.dynamic_axes()), at(resized, self.target))


@dataclass(frozen=True, kw_only=True)
class KerasArchitecture(Architecture):
    model: str  # a key of keras_export.MODELS

    def export_all(self, keras_python: Path) -> Exports:
        fixed, again = (self.feed(size)["input"].shape for size in (self.exported, self.target))
        dynamic = [None if axis in self.dynamic_axes()["input"] else length for axis, length in enumerate(fixed)]
        with tempfile.TemporaryDirectory() as scratch:
            files = {f"{scratch}/{index}.onnx": shape for index, shape in enumerate((fixed, dynamic, again))}
            command = [keras_python, Path(__file__).with_name("keras_export.py"), self.model, json.dumps(files)]
            process = subprocess.run(command, capture_output=True, text=True, check=False)
            if process.returncode:
                raise RuntimeError(process.stderr[-350:])
            return Exports(*(onnx.load(path) for path in files))
