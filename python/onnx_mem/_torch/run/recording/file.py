"""Writes a recording, version 1. See docs/reference/recordings.md."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import helper

from ..request import Request
from .sample import Sample, Source

_DOMAIN = "onnx_mem.script"
_VERSION = 1


def _node(kind: str, name: str, columns: dict[str, list[int]], **numbers: Any) -> Any:
    node = helper.make_node(kind, [], [name], domain=_DOMAIN, **numbers)
    for column, values in columns.items():
        node.attribute.add(name=column, type=onnx.AttributeProto.INTS).ints.extend(values)
    return node


def write(request: Request, samples: list[Sample]) -> None:
    operators: defaultdict[str, int] = defaultdict(lambda: len(operators))
    sites: defaultdict[Source, int] = defaultdict(lambda: len(sites))

    def with_index(item: dict[str, Any]) -> dict[str, Any]:
        return item | {"site": sites[item["site"]]}

    nodes, changes, described = [], [], []
    for number, sample in enumerate(samples):
        steps = {"operator": [operators[each] for each in sample.operators], "site": [sites[s] for s in sample.sites]}
        nodes.append(_node("Sample", f"sample_{number}", steps | sample.columns))
        for place, columns in enumerate(sample.changes):
            changes.append(_node("Change", f"change_{number}_{place}", columns, sample=number, change=place))
        facts: dict[str, Any] = {"sizes": sample.sizes} | sample.facts
        facts["growth"] = facts["growth"] and with_index(facts["growth"])
        described.append(facts | {"changes": [with_index(change) for change in facts["changes"]]})

    metadata = {
        "version": _VERSION,
        "torch": str(torch.__version__),
        "script": request.name,
        "argv": request.argv,
        "device": request.device,
        "parallel": samples[0].parallel,
        "compiled": samples[0].compiled,
        "operators": list(operators),
        "sites": [site._asdict() for site in sites],
        "samples": described,
    }
    graph = helper.make_graph(nodes + changes, "script", [], [])
    imports = [helper.make_opsetid("", 21), helper.make_opsetid(_DOMAIN, _VERSION)]
    model = helper.make_model(graph, opset_imports=imports, producer_name="onnx-mem", ir_version=10)
    helper.set_model_props(model, {_DOMAIN: json.dumps(metadata, separators=(",", ":"))})
    partial = Path(f"{request.output}.{os.getpid()}.partial")
    try:
        partial.write_bytes(model.SerializeToString())
        partial.replace(request.output)
    finally:
        partial.unlink(missing_ok=True)
