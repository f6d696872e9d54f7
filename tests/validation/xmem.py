"""Compares the predicted whole-device reading with the NVML peaks that the xMem project measured on GeForce cards.

The set-up is that of perf_estimator/{models,dataset,trainer/train_loop}.py in Stone-ResearchLife/xMem: torchvision's
models with their default 1000 classes, CIFAR-10 resized to 86 px, float32, cross-entropy, and optimizers at their
defaults, so SGD has no momentum. Three things in those runs do not show in an export: dropout, stochastic depth, and
that some cleared their gradients only after the forward pass. Runs that crashed are left out, since their peak is not
their need. Target: a median error under 10%.

xMem's get_ground_value_from_nvml subtracts the monitor's first sample from every reading, and its own estimates, which
are of the allocator's segments alone, match the result. So the context is left out here too; `--context 512MiB` shows
the error with it.
"""

import argparse
import csv
import math
from pathlib import Path

import harness
from harness import Json, NoAnswer, mebibytes

TABLE = "xmem_sample.csv"
MEDIAN_TARGET = 0.1


def prepare(options: argparse.Namespace) -> bool:
    """export the models of the table in --data"""
    import torch
    import torchvision
    from torch_export import export, from_torchvision, instantiate, save_weightless

    with (options.data / TABLE).open() as file:
        rows = [row for row in csv.DictReader(file) if row["real_oom"] == "0"]
    runs = {f"{row['model']}-{row['optimizer']}-{row['batch']}": row for row in rows}
    harness.write_json(options.folder / "runs.json", runs)
    sides = {row["model"]: int(row["image_size"]) for row in rows}
    torchvision_names = {name.replace("_", ""): name for name in torchvision.models.list_models()}

    def prepare_one(name: str) -> str:
        model = instantiate(from_torchvision(torchvision_names[name.lower()]))
        if isinstance(model, torchvision.models.VGG):
            # At this size the adaptive pool enlarges its input, which no ONNX pool does. A resize has the same shapes.
            model.avgpool = torch.nn.Upsample(size=model.avgpool.output_size)
        proto = export(model, {"input": torch.zeros(1, 3, sides[name], sides[name])})
        save_weightless(proto, options.folder / f"{name}.onnx")
        return f"{len(proto.graph.node)} nodes"

    return harness.prepare_each(harness.choose(sides, options.names), prepare_one)


def relative_errors(options: argparse.Namespace, name: str, run: Json) -> tuple[float, float]:
    """The binary's error, and xMem's."""
    measured = int(run["nvml_peak_bytes"])
    theirs = int(run["xmem_bytes"]) / measured - 1
    flags = ["--input", harness.spell((run["batch"], 3, run["image_size"], run["image_size"])), "--mode", "train"]
    flags += ["--runtime", "pytorch", "--precision", "fp32", "--optimizer", run["optimizer"].lower()]
    flags += ["--context", options.context]
    try:
        model = options.folder / f"{run['model']}.onnx"
        answer = harness.ask(options.binary, model, *flags, "--device", run["gpu_total_bytes"])
        predicted = harness.field(answer, "results", 0, "devices", 0, "reserved_bytes")
    except NoAnswer as failure:
        print(f"{name}: {failure.line()}")
        return math.inf, theirs
    ours = predicted / measured - 1
    if options.verbose or abs(ours) >= MEDIAN_TARGET or abs(ours) > abs(theirs):
        print(f"{name}: {ours:+.1%} (xMem {theirs:+.1%}), {mebibytes(predicted)} for {mebibytes(measured)}")
    return ours, theirs


def score(options: argparse.Namespace) -> bool:
    """compare the binary, and xMem, with the measured peaks"""
    runs = harness.read_json(options.folder / "runs.json")
    errors = [relative_errors(options, name, runs[name]) for name in harness.choose(runs, options.names)]
    (median, worst), (their_median, their_worst) = map(harness.error_summary, zip(*errors, strict=True))
    print(
        f"xMem's runs: {len(errors)}, median error {median:.1%} (target under {MEDIAN_TARGET:.0%}), worst {worst:.1%};"
        f" xMem's own {their_median:.1%} and {their_worst:.1%}"
    )
    return median < MEDIAN_TARGET


if __name__ == "__main__":
    script = harness.Script("xmem", __doc__)
    script.add_prepare(prepare).add_argument("--data", type=Path, required=True, help=f"the folder that has {TABLE}")
    script.add_score(score).add_argument("--context", default="0", help="the context to add; default: none")
    script.run()
