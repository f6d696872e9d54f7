"""Turns one of the onnx package's node test cases into a model for the binary and a record of its outputs."""

import math
from pathlib import Path

import onnx
from harness import Json, spell

CASES = Path(onnx.__file__).parent / "backend" / "test" / "data" / "node"
MOST_ELEMENTS_GIVEN_AS_VALUES = 64
PACKED_BITS = {"int4": 4, "uint4": 4, "float4_e2m1fn": 4, "int2": 2, "uint2": 2}

Value = onnx.TensorProto | onnx.SequenceProto | onnx.OptionalProto


def _read(path: Path, declared: onnx.ValueInfoProto) -> Value:
    kinds = {"tensor_type": onnx.TensorProto, "sequence_type": onnx.SequenceProto, "optional_type": onnx.OptionalProto}
    return kinds[declared.type.WhichOneof("value")].FromString(path.read_bytes())


def _tensors_in(value: Value) -> list[onnx.TensorProto]:
    if isinstance(value, onnx.TensorProto):
        return [value]
    if isinstance(value, onnx.SequenceProto):
        return list(value.tensor_values)
    return [value.tensor_value] if value.HasField("tensor_value") else list(value.sequence_value.tensor_values)


def _tensor_record(tensor: onnx.TensorProto) -> Json:
    if tensor.data_type == onnx.TensorProto.STRING:
        return {"dtype": "string", "shape": list(tensor.dims)}
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    bits = PACKED_BITS.get(dtype.name, 8 * dtype.itemsize) * math.prod(tensor.dims)
    return {"dtype": dtype.name, "shape": list(tensor.dims), "bytes": (bits + 7) // 8}


def _record(value: Value) -> Json:
    parts = [_tensor_record(tensor) for tensor in _tensors_in(value)]
    if isinstance(value, onnx.TensorProto):
        return parts[0]
    record: Json = {"kind": "optional"}
    if isinstance(value, onnx.SequenceProto):
        record = {"kind": "sequence", "elements": [part["shape"] for part in parts]}
    if all("bytes" in part for part in parts):
        record["bytes"] = sum(part["bytes"] for part in parts)
    return record


def _forget_shape(declared: onnx.TypeProto) -> None:
    kind = declared.WhichOneof("value")
    if kind == "tensor_type":
        declared.tensor_type.ClearField("shape")
    else:
        _forget_shape(getattr(declared, kind).elem_type)


def convert(name: str, target: Path) -> Json:
    model = onnx.load(CASES / name / "model.onnx")
    graph, data = model.graph, CASES / name / "test_data_set_0"
    flags: list[str] = []
    for index, declared in enumerate(list(graph.input)):
        value = _read(data / f"input_{index}.pb", declared)
        if isinstance(value, onnx.TensorProto) and math.prod(value.dims) <= MOST_ELEMENTS_GIVEN_AS_VALUES:
            value.name = declared.name
            graph.initializer.append(value)
            graph.input.remove(declared)
        else:
            for tensor in _tensors_in(value):
                flags += ["--input", f"{declared.name}:{spell(tensor.dims) or '[]'}"]
    outputs = {out.name: _record(_read(data / f"output_{i}.pb", out)) for i, out in enumerate(graph.output)}
    # The file must not give the answer away.
    del graph.value_info[:]
    for declared in graph.output:
        _forget_shape(declared.type)
    # Before version 4, an initializer had to be an input too.
    model.ir_version = max(model.ir_version, 4)
    target.write_bytes(model.SerializeToString())
    return {"flags": flags, "outputs": outputs}
