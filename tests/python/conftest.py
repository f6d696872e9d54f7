"""The program under test is ONNX_MEM_BINARY, or else the one in build/."""

import os
from pathlib import Path

import onnx
import pytest

ROOT = Path(__file__).resolve().parents[2]
os.environ.setdefault("ONNX_MEM_BINARY", str(ROOT / "build" / "onnx-mem"))


@pytest.fixture(scope="session")
def samples() -> Path:
    return ROOT / "samples"


@pytest.fixture
def skip_model() -> onnx.ModelProto:
    """Without reuse the peak is at Add, where a, b and y are alive: 3 KiB for each row of the batch."""
    return onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        skip (float[rows, 256] x) => (float[rows, 256] y) {
            a = Exp(x)
            b = Neg(a)
            y = Add(a, b)
        }""")


@pytest.fixture
def markup() -> str:
    return "</script><b>"


@pytest.fixture
def markup_model(skip_model: onnx.ModelProto, markup: str) -> onnx.ModelProto:
    """The peak's node and one of its tensors have names that are HTML."""
    _, negate, add = skip_model.graph.node
    add.name = negate.output[0] = add.input[1] = markup
    return skip_model
