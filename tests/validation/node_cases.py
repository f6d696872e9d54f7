"""Runs the onnx package's own node test cases, and compares the type and shape of every output.

Small inputs are given as values, and the shapes that the files declare for their outputs are removed.
Target: at least 99% exact or a valid bound, and none wrong.
"""

import argparse
import collections

import harness
import shape_check
from shape_check import Outcome

ANSWERED_TARGET = 0.99


def prepare(options: argparse.Namespace) -> bool:
    """convert the installed onnx package's cases"""
    from node_case_files import CASES, convert

    index = options.folder / "cases.json"
    cases = harness.read_json(index) if options.names and index.exists() else {}
    for name in harness.choose(sorted(path.parent.name for path in CASES.glob("*/model.onnx")), options.names):
        cases[name] = convert(name, options.folder / f"{name}.onnx")
    harness.write_json(index, cases)
    print(f"{len(cases)} cases of onnx {harness.versions('onnx')['onnx']}")
    return True


def score(options: argparse.Namespace) -> bool:
    """compare the binary with the cases' expected outputs"""
    cases = harness.read_json(options.folder / "cases.json")
    counts: collections.Counter[Outcome] = collections.Counter()
    for name in harness.choose(cases, options.names):
        case = cases[name]
        judgement = shape_check.judge(options.binary, options.folder / f"{name}.onnx", case["flags"], case["outputs"])
        shape_check.report(name, judgement, verbose=options.verbose)
        counts[judgement.outcome] += 1
    answered = (counts[Outcome.EXACT] + counts[Outcome.BOUND]) / counts.total()
    print(
        f"node cases: {counts.total()} run, {', '.join(f'{counts[outcome]} {outcome.value}' for outcome in Outcome)};"
        f" {answered:.2%} exact or a bound (target {ANSWERED_TARGET:.0%}, none wrong)"
    )
    return answered >= ANSWERED_TARGET and not counts[Outcome.WRONG]


if __name__ == "__main__":
    script = harness.Script("node_cases", __doc__)
    script.add_prepare(prepare)
    script.add_score(score)
    script.run()
