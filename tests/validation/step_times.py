"""Compares step_seconds with published step times.

`timm` takes 40 models of timm's tables: training on an RTX 3090 under PyTorch 1.12, and inference on an RTX 4090. They
are drawn with a fixed seed, from the models that the constants of devices/speed.cpp were not fitted on. Those were the
models of timm_fits.py and of the reference corpus, with the small batches of the other cards for the cost of a launch.

`cards` takes NeuSight's float32 transformers on data-centre cards, which the catalogue's factors come from, and
torchvision's networks at a batch of 12.

Target: of the pairs of timm's models that are 1.2 to 2 times apart, 95% are put in the right order.
"""

import argparse
import csv
import itertools
import json
import random
import shutil
import statistics
import sys
from pathlib import Path

import harness
from harness import Json

TRAINING = "timm/benchmark-train-amp-nchw-pt112-cu113-rtx3090.csv"
INFERENCE = "timm/benchmark-infer-amp-nchw-pt291-cu128-4090.csv"
COUNT, SEED = 40, 25
PARAMETER_TOLERANCE = 0.01
FLAGS = {
    "train": ("--mode", "train", "--optimizer", "momentum", "--attention", "written", "--device", "rtx3090"),
    "infer": ("--mode", "inference", "--device", "rtx4090-no-ecc"),
}
CARDS = {
    "Tesla_P4": "p4",
    "Tesla_P100-PCIE-16GB": "p100",
    "Tesla_T4": "t4",
    "Tesla_V100-PCIE-32GB": "v100-32",
    "NVIDIA_L4": "l4",
    "NVIDIA_A100-PCIE-40GB": "a100-40",
    "NVIDIA_A100_80GB_PCIe": "a100-80",
    "NVIDIA_H100_80GB_HBM3": "h100",
}
GPT = {"model_type": "gpt2", "n_positions": 2048, "architectures": ["GPT2LMHeadModel"]}
LARGE = {"num_hidden_layers": 24, "architectures": None}
TRANSFORMERS = {
    "gpt2_large": GPT | {"n_embd": 1280, "n_layer": 36, "n_head": 20},
    "gpt3_xl": GPT | {"n_embd": 3072, "n_layer": 24, "n_head": 24},
    "gpt3_27": GPT | {"n_embd": 2560, "n_layer": 32, "n_head": 32},
    "opt_13": LARGE | {"model_type": "opt", "hidden_size": 2048, "ffn_dim": 8192, "num_attention_heads": 32},
    "bert_large": LARGE
    | {"model_type": "bert", "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16},
}


def rows_of(path: Path) -> list[dict[str, str]]:
    with path.open() as file:
        return list(csv.DictReader(file))


def draw(data: Path, fitted_on: list[str]) -> list[dict[str, str]]:
    import timm
    import timm_fits

    from onnx_mem._transformers.models import create_timm_model

    known = {*timm_fits.select(data / TRAINING), *fitted_on}
    rows = [row for row in rows_of(data / TRAINING) if row["model"] not in known and timm.is_model(row["model"])]
    rows = [row for row in rows if not timm_fits.DEVELOPED_ON.fullmatch(row["model"])]
    random.Random(SEED).shuffle(rows)

    def is_unchanged(row: dict[str, str]) -> bool:
        count = sum(weight.numel() for weight in create_timm_model(row["model"]).parameters())
        return abs(count / 1e6 / float(row["param_count"]) - 1) <= PARAMETER_TOLERANCE

    return list(itertools.islice(filter(is_unchanged, rows), COUNT))


def prepare(options: argparse.Namespace) -> bool:
    """draw the models from the tables in --data, and export them"""
    sys.path.insert(0, str(harness.ROOT / "python"))
    import torch
    import torchvision

    import onnx_mem
    from onnx_mem._transformers.cache import cached_export
    from onnx_mem._transformers.request import Request

    runs: list[Json] = []
    inference = {row["model"]: row for row in rows_of(options.data / INFERENCE)}
    for trained in draw(options.data, options.fitted_on.split(",")):
        name = trained["model"]
        for mode, row in (("train", trained), ("infer", inference.get(name))):
            if row:
                size = ("--batch", row[f"{mode}_batch_size"], "--resolution", row[f"{mode}_img_size"])
                flags = [*FLAGS[mode], *size, "--precision", "amp"]
                runs.append(
                    {"set": f"timm {mode}", "model": name, "flags": flags, "ms": float(row[f"{mode}_step_time"])}
                )
    for row in rows_of(options.data / "step_times_other_cards.csv"):
        is_transformer = row["model"] in TRANSFORMERS
        flags = ["--mode", "train" if row["mode"] == "train" else "inference", "--batch", row["batch"]]
        flags += ["--tokens" if is_transformer else "--resolution", row["size"], "--precision", row["precision"]]
        flags += ["--device", CARDS.get(row["card"], row["card"]), "--optimizer", "sgd", "--attention", "written"]
        kind = "cards: transformers" if is_transformer else "cards: batch 12"
        runs.append({"set": kind, "model": row["model"], "flags": flags, "ms": float(row["step_ms"])})
    harness.write_json(options.folder / "runs.json", {"runs": runs})

    def export(name: str) -> str:
        path = options.folder / f"{name}.onnx"
        if any(run["model"] == name and run["set"] == "cards: batch 12" for run in runs):
            onnx_mem.export(torchvision.models.get_model(name), torch.ones(2, 3, 224, 224), path)
            return "exported"
        if name in TRANSFORMERS:
            path.with_suffix(".json").write_text(json.dumps(TRANSFORMERS[name]))
        shutil.copy(cached_export(Request(str(path.with_suffix(".json")) if name in TRANSFORMERS else name, 0)), path)
        return "exported"

    return harness.prepare_each(harness.choose(dict.fromkeys(run["model"] for run in runs), options.names), export)


def share_in_order(times: list[tuple[float, float]]) -> tuple[float, int]:
    """`times` are the real and the predicted ones for a sample."""
    pairs = [(quick, slow) for quick, slow in itertools.permutations(times, 2) if 1.2 <= slow[0] / quick[0] <= 2]
    return sum(quick[1] < slow[1] for quick, slow in pairs) / len(pairs), len(pairs)


def score(options: argparse.Namespace) -> bool:
    """compare the times, and the order of the pairs"""
    sets: dict[str, list[tuple[float, float]]] = {}
    for run in harness.read_json(options.folder / "runs.json")["runs"]:
        try:
            report = harness.ask(
                options.binary, options.folder / f"{run['model']}.onnx", "--runtime=pytorch", *run["flags"]
            )
        except harness.NoAnswer as refusal:
            print(f"{run['set']}, {run['model']}: {refusal.line()}")
            continue
        (result,) = report["results"]
        predicted = 1000 * result["devices"][0]["step_seconds"]
        sets.setdefault(run["set"], []).append((run["ms"] / result["batch"], predicted / result["batch"]))
        if options.verbose:
            print(f"{run['set']}, {run['model']}: {predicted:.1f} ms, really {run['ms']}")
    is_met = True
    for name, times in sets.items():
        errors = sorted(abs(predicted / real - 1) for real, predicted in times)
        line = f"{name}, {len(times)} runs: median error {statistics.median(errors):.1%}"
        line += f", 90th percentile {errors[int(0.9 * (len(errors) - 1))]:.1%}, worst {errors[-1]:.0%}"
        if name.startswith("timm"):
            share, count = share_in_order(times)
            line += f"; {share:.1%} of {count} pairs in order"
            is_met = is_met and share >= 0.95
        print(line)
    return is_met


if __name__ == "__main__":
    script = harness.Script("step_times", __doc__)
    parser = script.add_prepare(prepare)
    parser.add_argument("--data", type=Path, required=True, help="the folder with timm/ and step_times_other_cards.csv")
    parser.add_argument("--fitted-on", default="", help="further models to leave out, separated by commas")
    script.add_score(score)
    script.run()
