"""The bytes of each weight that a config's quantization_config packs."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

_NF4_BLOCK, _NESTED_BLOCK = 64, 256
_MXFP4_BLOCK = 32
_SKIP_KEYS = ("modules_to_not_convert", "llm_int8_skip_modules", "ignored_layers")


@dataclass(frozen=True)
class _Format:
    method: str
    bits: int
    constants: Callable[[int, int], float]  # bytes beside the values, for a matrix of so many outputs and inputs
    layers: bool = True
    experts: bool = True
    # These two follow the quantizers of transformers.
    trains: bool = True
    least_capability: float = 0


def _in_groups(method: str, stated: dict[str, Any]) -> _Format:
    """A float16 scale and a packed zero for each group. GPTQ also keeps each input's group as an int32."""
    bits, group = stated.get("bits", stated.get("w_bit", 4)), stated.get("group_size", stated.get("q_group_size", 128))

    def constants(outputs: int, inputs: int) -> float:
        groups = math.ceil(inputs / group) if group > 0 else 1
        return float(outputs * groups * (2 + bits / 8) + (4 * inputs if method == "gptq" else 0))

    return _Format(method, bits, constants)


def _format_of(stated: dict[str, Any]) -> _Format | None:
    method = str(stated.get("quant_method", "bitsandbytes")).lower()
    if method == "bitsandbytes" and stated.get("load_in_8bit"):
        return _Format(method, 8, lambda outputs, _: 4 * outputs, experts=False)
    if method == "bitsandbytes" and stated.get("load_in_4bit"):
        per_block = 1 + 4 / _NESTED_BLOCK if stated.get("bnb_4bit_use_double_quant") else 4
        return _Format(method, 4, lambda outputs, inputs: outputs * inputs / _NF4_BLOCK * per_block, experts=False)
    if method in ("gptq", "awq"):
        return _in_groups(method, stated)
    if method in ("fp8", "fbgemm_fp8"):
        rows, columns = stated.get("weight_block_size") or (1, math.inf)

        def scales(outputs: int, inputs: int) -> float:
            return float(4 * math.ceil(outputs / rows) * max(math.ceil(inputs / columns), 1))

        return _Format(method, 8, scales, trains=False, least_capability=8.9)
    if method == "mxfp4" and not stated.get("dequantize"):
        return _Format(
            method,
            4,
            lambda outputs, inputs: outputs * inputs / _MXFP4_BLOCK,
            False,
            trains=False,
            least_capability=7.5,
        )
    return None


def _matrices(model: Any, packed: _Format) -> Iterator[tuple[str, int, int, int]]:
    """Each candidate's name, number of matrices, outputs and inputs."""
    head = model.get_output_embeddings()
    layers = [each for each in model.modules() if isinstance(each, torch.nn.Linear)]
    for path, module in model.named_modules():
        # Only bitsandbytes packs a model as it is loaded. The others' tools leave all but the text's blocks alone.
        is_in_block = re.search(r"\.\d+\.", path) and not re.search("vis|audio", path)
        if "lora_" in path or module in (head, *layers[-1:]) or not (is_in_block or packed.method == "bitsandbytes"):
            continue
        for name, weight in module.named_parameters(path, recurse=False):
            if packed.experts and weight.dim() == 3 and "experts" in path:
                yield name, *weight.shape
            elif packed.layers and weight.dim() == 2 and isinstance(module, torch.nn.Linear):
                yield name, 1, weight.shape[0], weight.shape[1]
            elif packed.layers and weight.dim() == 2 and type(module).__name__ == "Conv1D":
                yield name, 1, weight.shape[1], weight.shape[0]


def quantization_of(model: Any, settings: dict[str, Any], notes: list[str]) -> dict[str, Any] | None:
    stated = settings.get("quantization_config") or settings.get("text_config", {}).get("quantization_config")
    if not stated:
        return None
    if not (packed := _format_of(stated)):
        notes.append(
            f"weights are counted unpacked: the config's quantization ({stated.get('quant_method')}) is unknown"
        )
        return None
    if packed.method == "mxfp4":
        notes.append("MXFP4 needs the packages triton and kernels; without them the weights are unpacked (--base bf16)")
    skipped = [re.escape(each).replace(r"\*", ".*") for key in _SKIP_KEYS for each in stated.get(key) or ()]
    sizes = {
        name: count * math.ceil(outputs * inputs * packed.bits / 8 + packed.constants(outputs, inputs))
        for name, count, outputs, inputs in _matrices(model, packed)
        if not any(re.search(rf"(^|\.){pattern}\.", name) for pattern in skipped)
    }
    fields = ("method", "bits", "trains", "least_capability")
    return {name: getattr(packed, name) for name in fields} | {"bytes": sizes}
