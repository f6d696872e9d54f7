"""Asks for each fixed-size image model in a folder at twice its batch and at twice its resolution.

Such files cannot be exported again, so the check is on how their declared outputs must scale. Twice the batch doubles
the first axis. Twice the resolution doubles the sides of a map, about quadruples a list of anchors, and leaves class
scores alone. Target: every answer scales so, or is a refusal that names a node. The models are read in place.
"""

import argparse
import collections
from pathlib import Path

import harness
import shape_check
from harness import Json, NoAnswer
from shape_check import Judgement, Outcome

SMALLEST_SIDE = 16
IMAGE_CHANNELS = (1, 3, 4)
# Strided layers round their sides up, so four times the pixels gives slightly under four times the anchors.
ANCHOR_TOLERANCE = 0.02

Declared = list[int | None]  # None is a length that depends on data


def spatial_axes(shape: Declared) -> tuple[int, int] | None:
    """The axes of height and width, if this is the shape of an image of a fixed size."""
    for channels, axes in ((1, (2, 3)), (3, (1, 2))):
        if (
            len(shape) == 4
            and shape[channels] in IMAGE_CHANNELS
            and all((shape[a] or 0) >= SMALLEST_SIDE for a in axes)
        ):
            return axes
    return None


def describe(path: Path) -> Json | None:
    import onnx

    graph = onnx.load(path, load_external_data=False).graph
    weights = {weight.name for weight in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    if len(inputs) != 1 or not inputs[0].type.tensor_type.shape.dim:
        return None
    batch_name = inputs[0].type.tensor_type.shape.dim[0].dim_param

    def declared(value: onnx.ValueInfoProto) -> Declared:
        dims = value.type.tensor_type.shape.dim
        return [1 if batch_name and dim.dim_param == batch_name else dim.dim_value or None for dim in dims]

    shape = declared(inputs[0])
    if not spatial_axes(shape):
        return None
    names = {name for node in graph.node for name in (node.name, *node.input, *node.output)}
    return {
        "path": str(path.resolve()),
        "input": [shape[0] or 1, *shape[1:]],
        "outputs": {value.name: declared(value) for value in graph.output},
        "names": sorted(names - {"", inputs[0].name}),
    }


def prepare(options: argparse.Namespace) -> bool:
    """find the fixed-size image models in --corpus"""
    found = {path.stem: model for path in sorted(options.corpus.glob("*.onnx")) if (model := describe(path))}
    harness.write_json(options.folder / "models.json", found)
    print(f"{len(found)} fixed-size image models: {', '.join(found)}")
    return bool(found)


def growth(shape: Declared, change: str, image_axes: tuple[int, int]) -> dict[int, int]:
    """The factor by which each axis grows; the other axes stay."""
    if change == "batch":
        return {0: 2}
    if len(shape) == 4 and all(shape[axis] != 1 for axis in image_axes):
        return dict.fromkeys(image_axes, 2)
    return {1: 4} if len(shape) == 3 else {}


def scales(tensor: Json, before: Declared, factors: dict[int, int]) -> bool:
    if len(tensor["shape"]) != len(before) or tensor["exact"] == (None in before):
        return False
    for axis, (old, new) in enumerate(zip(before, tensor["shape"], strict=True)):
        factor = factors.get(axis, 1)
        if old is not None and abs(new / (old * factor) - 1) > (ANCHOR_TOLERANCE if factor == 4 else 0):
            return False
    return 0 not in tensor["shape"]


def judge(binary: Path, model: Json, change: str) -> Judgement:
    image_axes = spatial_axes(model["input"])
    assert image_axes
    factors = growth(model["input"], change, image_axes)
    shape = [length * factors.get(axis, 1) for axis, length in enumerate(model["input"])]
    try:
        answer = harness.ask(binary, "tensors", model["path"], "--input", harness.spell(shape))
        listed = {tensor["name"]: tensor for tensor in harness.field(answer, "tensors")}
    except NoAnswer as failure:
        outcome = Outcome.REFUSED if failure.refused else Outcome.WRONG
        return shape_check.require_name(Judgement(outcome, str(failure)), model["names"])
    for name, before in model["outputs"].items():
        if name not in listed:
            return Judgement(Outcome.WRONG, f"{name} is not listed")
        if not scales(listed[name], before, growth(before, change, image_axes)):
            return Judgement(Outcome.WRONG, f"{name} went from {before} to {listed[name]['shape']}")
    return Judgement(Outcome.EXACT)


def score(options: argparse.Namespace) -> bool:
    """check how the binary's outputs scale"""
    models = harness.read_json(options.folder / "models.json")
    counts: collections.Counter[Outcome] = collections.Counter()
    for name in harness.choose(models, options.names):
        for change in ("batch", "resolution"):
            judgement = judge(options.binary, models[name], change)
            shape_check.report(f"{name} at twice the {change}", judgement, verbose=options.verbose)
            counts[judgement.outcome] += 1
    print(
        f"public scaling: {counts.total()} sizes, {counts[Outcome.EXACT]} scale,"
        f" {counts[Outcome.REFUSED]} refused by name, {counts[Outcome.WRONG]} wrong (target 0)"
    )
    return not counts[Outcome.WRONG]


if __name__ == "__main__":
    script = harness.Script("public_scaling", __doc__)
    script.add(prepare).add_argument("--corpus", type=Path, required=True, help="a folder of ONNX files")
    script.add_score(score)
    script.run()
