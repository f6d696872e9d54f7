"""Exports the sample models to ONNX without their weights.

onnx-mem reads only the shapes of weights, so each large one points into a data file that is never written.
Needs the packages in tests/validation/requirements.txt.
"""

import argparse
import io
import warnings
from collections.abc import Callable
from pathlib import Path

import onnx
import timm
import torch
import torchvision
from torch import nn

# Smaller float tensors stay in the file: they can be scales or limits that decide a shape.
LARGEST_KEPT_BYTES = 255
WEIGHT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


def double_conv(channels_in: int, channels_out: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for channels in (channels_in, channels_out):
        layers.append(nn.Conv2d(channels, channels_out, kernel_size=3, padding=1, bias=False))
        layers += [nn.BatchNorm2d(channels_out), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class UpStage(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.upsample = nn.ConvTranspose2d(2 * channels, channels, kernel_size=2, stride=2)
        self.convs = double_conv(2 * channels, channels)

    def forward(self, coarse: torch.Tensor, skip: torch.Tensor) -> torch.Tensor:
        return self.convs(torch.cat((skip, self.upsample(coarse)), dim=1))


class UNet(nn.Module):
    """The classic U-Net with padded convolutions and BatchNorm. Sides must be multiples of 16."""

    def __init__(self, width: int = 64, depth: int = 4, classes: int = 2) -> None:
        super().__init__()
        widths = [width << level for level in range(depth)]
        self.stem = double_conv(3, width)
        self.encoder = nn.ModuleList(nn.Sequential(nn.MaxPool2d(2), double_conv(w, 2 * w)) for w in widths)
        self.decoder = nn.ModuleList(UpStage(w) for w in reversed(widths))
        self.classifier = nn.Conv2d(width, classes, kernel_size=1)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        features = [self.stem(image)]
        for stage in self.encoder:
            features.append(stage(features[-1]))
        for stage in self.decoder:
            features.append(stage(features.pop(), features.pop()))
        return self.classifier(features.pop())


# File name -> how to build the model, and the side of the image that it is exported at.
SAMPLES: dict[str, tuple[Callable[[], nn.Module], int]] = {
    "convnext_tiny": (lambda: timm.create_model("convnext_tiny"), 224),
    "efficientnet_b0": (lambda: timm.create_model("efficientnet_b0"), 224),
    "efficientnet_b4": (lambda: timm.create_model("efficientnet_b4"), 380),
    "efficientnet_b5": (lambda: timm.create_model("efficientnet_b5"), 456),
    "efficientnet_b6": (lambda: timm.create_model("efficientnet_b6"), 528),
    "resnet50": (torchvision.models.resnet50, 224),
    "unet": (UNet, 256),
    "vit_base": (lambda: timm.create_model("vit_base_patch16_224"), 224),
}


def imitate_training(model: nn.Module) -> nn.Module:
    """Makes every weight differ from every other. Exporters merge equal ones, and fresh biases are all zero."""
    with torch.no_grad():
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            learned = isinstance(tensor, nn.Parameter) or name.endswith(("running_mean", "running_var"))
            # Large matrices start out random already, and noise for them would double the time to build.
            if learned and tensor.is_floating_point() and (tensor.numel() < 2**16 or tensor.std() == 0):
                tensor += torch.empty_like(tensor).uniform_(0, 0.01)
    return model


def remove_weights(model: onnx.ModelProto, data_file: str) -> None:
    """Turns each large float initializer into a reference to `data_file`."""
    end = 0
    for weight in model.graph.initializer:
        length = len(weight.raw_data)
        if weight.data_type in WEIGHT_TYPES and length > LARGEST_KEPT_BYTES:
            weight.ClearField("raw_data")
            weight.data_location = onnx.TensorProto.EXTERNAL
            del weight.external_data[:]
            for key, value in (("location", data_file), ("offset", end), ("length", length)):
                weight.external_data.add(key=key, value=str(value))
            end += length


def remove_stack_traces(graph: onnx.GraphProto) -> None:
    """Stack traces hold paths of the exporting machine."""
    for node in graph.node:
        node.ClearField("doc_string")
        for entry in [entry for entry in node.metadata_props if entry.key.endswith("stack_trace")]:
            node.metadata_props.remove(entry)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                remove_stack_traces(attribute.g)


def save_weightless(model: onnx.ModelProto, path: Path) -> None:
    remove_weights(model, f"{path.name}.data")
    remove_stack_traces(model.graph)
    path.write_bytes(model.SerializeToString())


def export_sample(name: str, folder: Path) -> Path:
    build, side = SAMPLES[name]
    torch.manual_seed(0)
    model, buffer = imitate_training(build().eval()), io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        image = torch.zeros(1, 3, side, side)
        torch.onnx.export(
            model, (image,), buffer, input_names=["input"], output_names=["output"], opset_version=17, dynamo=False
        )
    path = folder / f"{name}.onnx"
    save_weightless(onnx.load_from_string(buffer.getvalue()), path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(SAMPLES)}")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent)
    options = parser.parse_args()
    if unknown := set(options.names) - set(SAMPLES):
        parser.error(f"no such sample: {', '.join(sorted(unknown))}")
    for name in options.names or SAMPLES:
        path = export_sample(name, options.folder)
        print(f"{path.name}: {path.stat().st_size // 1024} KiB", flush=True)


if __name__ == "__main__":
    main()
