"""Records a pretrained model's training step, and adds to the file what its config says."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import torch

from .._errors import ExportError
from .._process import patched
from .._torch.export.api import export_step
from .._torch.export.hints import ModelHints, NodeHints
from .._torch.export.record import Job
from .._torch.export.resize import MOST_COMPUTED_BYTES
from .examples import Example, example_for
from .lengths import counts
from .models import Loaded
from .quantization import quantization_of
from .request import Request

_EXPERT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
# The model types whose loss liger-kernel 0.8 fuses. For any other, use_liger_kernel=True does nothing.
_LIGER_TYPES = """
    deepseek_v2 deepseek_v3 exaone4 falcon_h1 gemma gemma2 gemma3 gemma3_text gemma4_text glm4 glm4v glm4v_moe gpt_oss
    granite hunyuan_v1_dense hunyuan_v1_moe internvl llama llama4_text llava ministral mistral mixtral mllama nemotron
    olmo2 olmo3 paligemma phi3 qwen2 qwen2_5_vl qwen2_vl qwen3 qwen3_5 qwen3_5_moe qwen3_moe qwen3_next qwen3_vl
    qwen3_vl_moe smollm3
"""


@contextlib.contextmanager
def _grouped_experts() -> Iterator[None]:
    """Chooses the kernel that a GPU runs. The library's own test looks at the address of the weights."""
    experts = sys.modules.get("transformers.integrations.moe")
    with contextlib.ExitStack() as stack:
        if hasattr(experts, "_can_use_grouped_mm"):
            stack.enter_context(patched(experts, "_can_use_grouped_mm", lambda *_, **__: True))
        yield


def _export(loaded: Loaded, example: Example, path: Path) -> bool:
    """Says whether the file is only approximate at other sizes."""
    losses = []

    def set_loss_aside(_module: Any, _arguments: Any, output: Any) -> Any:
        if isinstance(output, torch.Tensor):
            return output
        losses.append(output.get("loss"))
        tensors = {name: each for name, each in output.items() if name != "loss" and isinstance(each, torch.Tensor)}
        return tuple([each for name, each in tensors.items() if "logits" in name] or tensors.values())

    loss = (lambda _: losses.pop()) if example.has_loss else None
    job = Job(loaded.model, example.inputs, loss, None, training=True, most_computed_bytes=MOST_COMPUTED_BYTES)
    with loaded.model.register_forward_hook(set_loss_aside), _grouped_experts():
        return export_step(job, path).is_approximate


def _mark_loss(graph: Any, returned: int) -> None:
    """The model computes its own loss after its outputs. Marked as such, it is left out of inference."""
    outputs = {each.name for each in graph.output[:returned]}
    position = max(index for index, node in enumerate(graph.node) if outputs.intersection(node.output))
    for node in graph.node[position + 1 :]:
        if hints := NodeHints.read(node):
            hints.loss = True
            hints.write(node)


def _experts_note(graph: Any) -> str:
    operators = {node.op_type for node in graph.node}
    if "_grouped_mm" in operators:
        return "the experts' load is the exact total, tokens x top-k: in a grouped product, routing changes no size"
    if operators & {"nonzero", "index_add"}:
        raise ExportError(
            "it loops over the experts that the data selects, so its config gives no bound on their load\n"
            "  help: pip install --upgrade transformers, or pass the model and real tokens to onnx_mem.from_torch"
        )
    return "the experts' load is a bound that the model itself allocates, whatever the routing"


def _typical_sizes(graph: Any, example: Example) -> dict[str, int]:
    sizes = {"batch": 1}
    for given in graph.input:
        if given.name in example.typical and (name := given.type.tensor_type.shape.dim[-1].dim_param):
            sizes.setdefault(name, example.typical[given.name])
    return sizes


def record(loaded: Loaded, request: Request, path: Path) -> None:
    example = example_for(loaded, request)
    is_approximate = _export(loaded, example, path) and not request.is_exact
    exported, core, notes = onnx.load(path), loaded.core, loaded.notes + example.notes
    hints = ModelHints.read(exported)
    assert hints
    if example.has_loss:
        _mark_loss(exported.graph, hints.returned)
    if not loaded.source.is_timm and any(count > 1 for count in counts(core.config.get_text_config(), _EXPERT_KEYS)):
        notes.append(_experts_note(exported.graph))
    if is_approximate:
        notes.append("some sizes hold only for the example that was recorded")
    if not request.is_exact:
        typical = _typical_sizes(exported.graph, example)
        hints.sizes = {axis: typical.get(axis, extent) for axis, extent in hints.sizes.items()}
    limits: dict[str, tuple[int, int | None]] = {name: (1, most) for name, most in loaded.positions.items()}
    limits["input_ids"] = (example.least_tokens, loaded.positions.get("input_ids"))
    hints.pretrained = {
        "loader": loaded.loader,
        "has_adapters": loaded.source.adapter is not None,
        "takes_padding": "input_ids" in example.inputs,
        "takes_checkpoints": bool(getattr(core, "supports_gradient_checkpointing", False)),
        "takes_liger": loaded.source.settings.get("model_type") in _LIGER_TYPES.split() and core.can_generate(),
        "is_approximate": is_approximate,
        "limits": limits,
        "recorded_for": loaded.lengths.recorded_for(request.tokens),
        "resolution": example.resolution,
        "quantization": quantization_of(loaded.model, loaded.source.settings, notes),
    }
    hints.notes += notes
    hints.write(exported)
    onnx.save(exported, path)
