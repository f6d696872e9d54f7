"""Runs the program under test, which is ONNX_MEM_BINARY or else the one in build/, and writes models for it."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

import onnx.parser

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("ONNX_MEM_BINARY", ROOT / "build" / "onnx-mem")).resolve()
KIB, MIB, GIB = 2**10, 2**20, 2**30


def run(*arguments: object, status: int = 0, **options: Any) -> subprocess.CompletedProcess[str]:
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8", **options}
    process = subprocess.run([BINARY, *map(str, arguments)], check=False, **options)
    assert process.returncode == status, f"{process.stdout}{process.stderr}"
    return process


def run_json(*arguments: object, status: int = 0) -> Any:
    return json.loads(run(*arguments, "--format", "json", status=status).stdout)


def result_of(*arguments: object) -> Any:
    (result,) = run_json(*arguments)["results"]
    return result


def error_of(*arguments: object) -> str:
    process = run(*arguments, status=2)
    assert process.stdout == ""
    return process.stderr


def sample(name: str) -> Path:
    return ROOT / "samples" / f"{name}.onnx"


def serialized(graph: str) -> bytes:
    header = '<ir_version: 8, opset_import: ["": 17], producer_name: "pytorch">'
    return onnx.parser.parse_model(header + graph).SerializeToString()


def write_model(name: str, graph: str) -> str:
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(serialized(graph))
    return name


def write_layer(name: str = "net.onnx", width: int = 256) -> str:
    """One layer, `fc`. Its weight is `width` KiB; a sample takes 1 KiB in x, and 4 x `width` bytes in y."""
    return write_model(
        name, f'g (float[1,256] x) => (y) <float[256,{width}] w = {{}}> {{ ["/fc/MatMul"] y = MatMul(x, w) }}'
    )
