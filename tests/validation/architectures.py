"""Exports many architectures at a fixed size and dynamic, and compares shapes with ONNX Runtime at another size.

For a fixed-size file the truth is the architecture exported again at that size: every tensor where the two graphs have
the same structure, and otherwise the outputs. The same goes for a dynamic file that has a size baked in after all.
Target: none silently wrong, and at least 90% of the fixed-size files retargeted; the rest are refused by name.
"""

import argparse
import collections
import contextlib
import sys
from pathlib import Path

import harness
import shape_check
from harness import Json
from shape_check import Outcome

RETARGETED_TARGET = 0.9
VARIANTS = ("fixed", "dynamic")


def prepare(options: argparse.Namespace) -> bool:
    """export the architectures, and run them in ONNX Runtime"""
    import onnx
    from architecture_models import ARCHITECTURES
    from ort_shapes import carry_over, observe
    from torch_export import save_weightless

    def save(case: str, model: onnx.ModelProto, feed: dict, records: dict[str, Json], truth: str) -> str:
        graph = model.graph
        inputs = {value.name: feed[value.name].shape for value in graph.input if value.name in feed}
        names = [name for node in graph.node for name in (node.name, *node.input, *node.output) if name]
        document = {"inputs": inputs, "truth": truth, "names": sorted(set(names)), "tensors": records}
        harness.write_json(options.folder / f"{case}.json", document)
        save_weightless(model, options.folder / f"{case}.onnx")
        return f"{len(records)} tensors of {len(graph.node)} nodes ({truth})"

    def prepare_one(name: str) -> str:
        architecture = ARCHITECTURES[name]
        exports = architecture.export_all(options.keras_python)
        feed, dynamic_feed = architecture.feed(architecture.target), architecture.feed(architecture.dynamic_target())
        again = observe(exports.again, feed)
        fixed = carry_over(again, exports.again.graph, exports.fixed.graph)
        dynamic = (feed, carry_over(again, exports.again.graph, exports.dynamic.graph), "exported again")
        # ONNX Runtime's errors share no base class. One here means that a size is baked in.
        with contextlib.suppress(Exception):
            dynamic = (dynamic_feed, observe(exports.dynamic, dynamic_feed), "run")
        fixed_note = save(f"{name}.fixed", exports.fixed, feed, fixed, "exported again")
        return f"fixed {fixed_note}, dynamic {save(f'{name}.dynamic', exports.dynamic, *dynamic)}"

    return harness.prepare_each(harness.choose(ARCHITECTURES, options.names), prepare_one)


def score(options: argparse.Namespace) -> bool:
    """compare the binary with the recorded shapes"""
    prepared = sorted(path.name.removesuffix(".dynamic.json") for path in options.folder.glob("*.dynamic.json"))
    names = harness.choose(prepared, options.names)
    counts: dict[str, collections.Counter[Outcome]] = {variant: collections.Counter() for variant in VARIANTS}
    for name in names:
        for variant in VARIANTS:
            case = harness.read_json(options.folder / f"{name}.{variant}.json")
            model, flags = options.folder / f"{name}.{variant}.onnx", harness.input_flags(case["inputs"])
            judgement = shape_check.judge(options.binary, model, flags, case["tensors"])
            judgement = shape_check.require_name(judgement, [n for n in case["names"] if n not in case["inputs"]])
            shape_check.report(f"{name}.{variant}", judgement, verbose=options.verbose)
            counts[variant][Outcome.EXACT if judgement.outcome is Outcome.BOUND else judgement.outcome] += 1
    tallies = "; ".join(
        f"{variant}: {n[Outcome.EXACT]} right, {n[Outcome.REFUSED]} refused by name, {n[Outcome.WRONG]} wrong"
        for variant, n in counts.items()
    )
    retargeted = counts["fixed"][Outcome.EXACT] / len(names)
    print(
        f"architectures: {len(names)} run; {tallies};"
        f" {retargeted:.0%} retargeted (target {RETARGETED_TARGET:.0%}, none wrong)"
    )
    return retargeted >= RETARGETED_TARGET and not any(count[Outcome.WRONG] for count in counts.values())


if __name__ == "__main__":
    script = harness.Script("architectures", __doc__)
    script.add_prepare(prepare).add_argument(
        "--keras-python", type=Path, default=Path(sys.executable), help="a Python that has requirements-keras.txt"
    )
    script.add_score(score)
    script.run()
