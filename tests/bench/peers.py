"""Asks another tool for a model's memory, and for nothing more: peers.py TOOL FILE."""

import sys
from typing import Any


def _shaped_by_onnx_tool(path: str) -> Any:
    from onnx_tool import Model

    graph = Model(path).graph
    graph.graph_reorder_nodes()
    graph.shape_infer(None)
    return graph


def onnx_tool(path: str) -> int:
    """Its usual profile, which only adds the tensors up. The targets use it, since the arena may never finish."""
    graph = _shaped_by_onnx_tool(path)
    graph.profile()
    return graph.memory


def onnx_tool_arena(path: str) -> int:
    return _shaped_by_onnx_tool(path).compress_memory()[1]


def onnxsim(path: str) -> int:
    import onnx
    from onnxsim.memory_planning import plan_activation_memory

    return plan_activation_memory(onnx.load(path)).arena_bytes


if __name__ == "__main__":
    print({"onnx-tool": onnx_tool, "onnx-tool arena": onnx_tool_arena, "onnxsim": onnxsim}[sys.argv[1]](sys.argv[2]))
