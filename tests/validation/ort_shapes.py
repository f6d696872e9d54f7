"""Records the type and shape that ONNX Runtime computes for every node output."""

import copy

import numpy as np
import onnx
import onnxruntime
from harness import Json

DATA_DEPENDENT_OPERATORS = {"NonZero", "NonMaxSuppression", "Unique", "Compress"}


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _spread_data_dependence(graph: onnx.GraphProto, reached: set[str]) -> bool:
    """Adds every tensor downstream of an operator whose output size depends on data, and says if there was one."""
    found = False
    for node in graph.node:
        inside = [_spread_data_dependence(body, reached) for body in _subgraphs(node)]
        if node.op_type in DATA_DEPENDENT_OPERATORS or any(inside) or reached.intersection(node.input):
            reached.update(filter(None, node.output))
            found = True
    return found


def observe(model: onnx.ModelProto, feed: dict[str, np.ndarray]) -> dict[str, Json]:
    """Runs the graph as written, with no optimization, and with every tensor made an output."""
    names = [name for node in model.graph.node for name in node.output if name]
    opened = copy.deepcopy(model)
    opened.graph.ClearField("value_info")
    opened.graph.ClearField("output")
    for name in names:
        opened.graph.output.add(name=name)
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.intra_op_num_threads = 1
    settings.log_severity_level = 4
    runtime = onnxruntime.InferenceSession(opened.SerializeToString(), settings, providers=["CPUExecutionProvider"])
    # Exporters drop an input that nothing reads.
    values = runtime.run(names, {value.name: feed[value.name] for value in runtime.get_inputs()})
    data_dependent: set[str] = set()
    _spread_data_dependence(model.graph, data_dependent)
    return {
        name: {"dtype": value.dtype.name, "shape": list(value.shape), "bounded": name in data_dependent}
        for name, value in zip(names, values, strict=True)
        if isinstance(value, np.ndarray)
    }


def _structure(graph: onnx.GraphProto) -> list[tuple]:
    """Operators and wiring, without names. Kernel shapes tell apart parallel branches that are otherwise alike."""
    source = {name: (i, slot) for i, node in enumerate(graph.node) for slot, name in enumerate(node.output) if name}
    kernels = {weight.name: tuple(weight.dims) for weight in graph.initializer}
    return [
        (
            node.op_type,
            len(node.output),
            [source.get(name) or (kernels.get(name) if node.op_type == "Conv" else None) for name in node.input],
        )
        for node in graph.node
    ]


def carry_over(records: dict[str, Json], twin: onnx.GraphProto, graph: onnx.GraphProto) -> dict[str, Json]:
    """Renames what was observed on `twin`, another export of the architecture, to the tensors of `graph`."""
    if _structure(twin) == _structure(graph):
        nodes = zip(twin.node, graph.node, strict=True)
        pairs = [pair for theirs, ours in nodes for pair in zip(theirs.output, ours.output, strict=True)]
    else:
        pairs = [(theirs.name, ours.name) for theirs, ours in zip(twin.output, graph.output, strict=True)]
    return {ours: records[theirs] for theirs, ours in pairs if theirs in records}
