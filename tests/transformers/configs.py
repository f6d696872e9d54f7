"""Small configs, and questions about them."""

import json
from pathlib import Path
from typing import Any

import onnx_mem
from onnx_mem._transformers.cache import cached_export
from onnx_mem._transformers.request import Request

TEXT = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}


def saved(parent: Path, family: str, **settings: Any) -> Path:
    folder = parent / family
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": family, "dtype": "bfloat16", **TEXT, **settings}))
    return folder


def asked(model: Path | str, **options: Any) -> onnx_mem.Report:
    """Exports in this process first, since the program's own would import the libraries again."""
    tokens = options.get("tokens", 0)
    task, is_trusted = options.get("task", ""), options.get("trust_remote_code", False)
    cached_export(Request(str(model), tokens if isinstance(tokens, int) else 0, (), task, is_trusted))
    return onnx_mem.from_transformers(model, **options)


def trained(model: Path | str, **options: Any) -> onnx_mem.Result:
    (result,) = asked(model, **{"mode": "train", "device": "h100", **options})
    return result


def says(result: onnx_mem.Result, words: str) -> bool:
    return any(words in note for note in result.assumptions)
