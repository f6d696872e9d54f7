"""Compares predicted training peaks with the bytes of tensors that PyTorch holds (see reference_step.py).

The peaks are kept in training_peaks.json; prepare measures only those that it lacks, unless --measure is given.
They were taken on the CPU and hold no allocator overhead or workspace. Recurrent layers ran PyTorch's own cells, not
cuDNN. Target: a median error of at most 1%, and none above 5%.
"""

import argparse
import collections
import json
import math
from pathlib import Path

import harness
from harness import Json, NoAnswer, mebibytes, spell

PEAKS = Path(__file__).with_name("training_peaks.json")
MEDIAN_TARGET = 0.01
WORST_TARGET = 0.05


def save_peaks(runs: dict[str, Json]) -> None:
    """One run a line, so that a new measurement makes a readable diff."""
    versions = json.dumps(harness.versions("torch", "torchvision", "timm", "transformers"))
    lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(runs[name])}" for name in sorted(runs))
    PEAKS.write_text(f'{{"versions": {versions},\n "runs": {{\n{lines}\n}}}}\n')


def prepare(options: argparse.Namespace) -> bool:
    """export the models, and measure PyTorch"""
    import torch
    from reference_step import measure
    from torch_export import export, save_weightless
    from training_models import SUBJECTS

    runs = harness.read_json(PEAKS)["runs"] if PEAKS.exists() else {}

    def prepare_one(name: str) -> str:
        subject = SUBJECTS[name]
        model = subject.build()
        # torch.export treats a dimension of 1 as a constant, even where it is asked to keep it dynamic.
        batch = 2 if subject.dynamo and subject.dynamic else 1
        example = torch.zeros(batch, *subject.shape[1:], dtype=torch.int64 if subject.tokens else torch.float32)
        axes = {"input": {0: "batch"}} if subject.dynamic else None
        proto = export(model, {"input": example}, dynamo=subject.dynamo, axes=axes)
        save_weightless(proto, options.folder / f"{name}.onnx")
        for scenario, recipe in subject.recipes().items():
            if options.measure or f"{name}/{scenario}" not in runs:
                shape = subject.shape_for(recipe)
                found = measure(model, shape, recipe, tokens=subject.tokens)
                runs[f"{name}/{scenario}"] = {
                    "input": shape,
                    "flags": recipe.flags(),
                    "peak_bytes": found.peak.size,
                    "peak_phase": found.peak.phase,
                    "weight_bytes": found.weight_bytes,
                    "after_forward_bytes": found.after_forward_bytes,
                    "tensors": found.tensors,
                }
                save_peaks(runs)
        return f"{len(proto.graph.node)} nodes, {len(subject.recipes())} runs"

    return harness.prepare_each(harness.choose(SUBJECTS, options.names), prepare_one)


def relative_error(options: argparse.Namespace, name: str, run: Json) -> float:
    model = options.folder / f"{name.partition('/')[0]}.onnx"
    flags = ["--input", spell(run["input"]), "--mode", "train", "--runtime", "pytorch", "--device", "t4", *run["flags"]]
    try:
        predicted = harness.field(harness.ask(options.binary, model, *flags), "results", 0, "peak_bytes")
    except NoAnswer as failure:
        print(f"{name}: {failure.line()}")
        return math.inf
    error = predicted / run["peak_bytes"] - 1
    if options.verbose or abs(error) > MEDIAN_TARGET:
        print(
            f"{name} at {spell(run['input'])}: {error:+.2%}, {mebibytes(predicted)} for {mebibytes(run['peak_bytes'])}"
        )
    return error


def score(options: argparse.Namespace) -> bool:
    """compare the binary with the measured peaks; a NAME is MODEL or MODEL/SCENARIO"""
    runs = harness.read_json(PEAKS)["runs"]
    wanted = harness.choose({*runs, *(name.partition("/")[0] for name in runs)}, options.names)
    names = [name for name in runs if name in wanted or name.partition("/")[0] in wanted]
    errors = [relative_error(options, name, runs[name]) for name in names]
    median, worst = harness.error_summary(errors)
    models = {name.partition("/")[0] for name in names}
    print(
        f"training: {len(names)} runs of {len(models)} models, median error {median:.2%} (target {MEDIAN_TARGET:.0%}),"
        f" worst {worst:.2%} (target {WORST_TARGET:.0%}, missed by {sum(abs(e) > WORST_TARGET for e in errors)})"
    )
    return median <= MEDIAN_TARGET and worst <= WORST_TARGET


def trace(options: argparse.Namespace) -> bool:
    """list the storages that are alive at PyTorch's peak"""
    from reference_step import measure
    from training_models import SUBJECTS

    subject = SUBJECTS[harness.choose(SUBJECTS, [options.name])[0]]
    recipe = subject.recipes()[harness.choose(subject.recipes(), [options.scenario])[0]]
    found = measure(subject.build(), subject.shape_for(recipe), recipe, tokens=subject.tokens, real=options.real)
    groups = collections.Counter(found.peak.storages)
    for storage, count in sorted(groups.items(), key=lambda group: -group[0].size * group[1]):
        what = f"{storage.phase:<9} {storage.origin:<32} {storage.dtype}[{spell(storage.shape)}]"
        print(f"{storage.size * count:>13} {count:>4} x {what}")
    print(f"peak of {found.peak.size} bytes in {found.peak.phase}, at {found.peak.operator} ({found.tensors} tensors)")
    return True


if __name__ == "__main__":
    script = harness.Script("training", __doc__)
    script.add_prepare(prepare).add_argument("--measure", action="store_true", help="replace the recorded peaks")
    script.add_score(score)
    tracing = script.add(trace)
    tracing.add_argument("name", metavar="NAME")
    tracing.add_argument("scenario", metavar="SCENARIO", help="fp32, amp, or another key of training_peaks.json")
    tracing.add_argument("--real", action="store_true", help="compute with real data, to check the fake tensors")
    script.run()
