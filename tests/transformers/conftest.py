"""These tests need torch, transformers and the hub. The program is ONNX_MEM_BINARY, or else the one in build/."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
os.environ.setdefault("ONNX_MEM_BINARY", str(ROOT / "build" / "onnx-mem"))
os.environ["PYTHONPATH"] = str(ROOT / "python")  # for the Python that the program starts


@pytest.fixture(autouse=True)
def cache(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    import huggingface_hub.constants  # noqa: F401 - it reads XDG_CACHE_HOME once, and keeps the user's own

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "onnx-mem"
