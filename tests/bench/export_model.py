"""Exports a timm model with weights of their real size inside the file: export_model.py NAME SIDE FILE."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "validation"))
import onnx
import torch
from torch_export import export, from_timm, instantiate


def main() -> None:
    name, side, path = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
    with torch.no_grad():
        model = export(instantiate(from_timm(name)), {"input": torch.zeros(1, 3, side, side)})
    # Renamed last, so that an interrupted export is made again.
    partial = path.with_suffix(".partial")
    onnx.save(model, partial, format="protobuf")
    partial.rename(path)


if __name__ == "__main__":
    main()
