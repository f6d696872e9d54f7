"""Whole-process time and peak memory of onnx-mem beside its peers, on the same files with real-size weights.

The first run installs the peers and exports the models under .cache/bench. Needs GNU time. Exits 1 on a missed target.
"""

import argparse
import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
CACHE = ROOT / ".cache" / "bench"

# Name -> timm's name for it, and the side of its images.
MODELS = {
    "efficientnet_b7": ("efficientnet_b7", 600),
    "resnet50": ("resnet50", 224),
    "swin_tiny": ("swin_tiny_patch4_window7_224", 224),
}
LANGUAGE_MODELS = ("llama_7b", "llama_70b")
ONNXSIM = "onnxsim==0.8.1"
# Enough for activations to set the peak, so that a plan has something to save.
TRAINING = ("--mode", "train", "--batch", "16", "--device", "t4")
# Both sizes fit this card, so that no search for advice is timed.
FINE_TUNING = ("--mode", "train", "--lora", "16", "--base", "nf4", "--remat", "blocks", "--device", "h100")
ROUNDS = 7
LIMIT_SECONDS = 20
TIMED_OUT_STATUS = 124

Command = Sequence[str | Path]


@dataclass(frozen=True)
class Cost:
    seconds: float
    spread: float  # the slowest run less the quickest
    peak_bytes: int
    runs: int


class Failed(Exception):
    pass


def environment(name: str, requirements: Path) -> Path:
    """The interpreter of a virtual environment that holds these requirements."""
    folder = CACHE / name
    python, installed = folder / "bin" / "python", folder / "installed.txt"
    if not installed.exists() or installed.read_text() != requirements.read_text():
        print(f"installing {requirements.relative_to(ROOT)}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--requirement", requirements], check=True)
        shutil.copy(requirements, installed)
    return python


def install_onnxsim(python: Path) -> bool:
    command: Command = [python, "-m", "pip", "install", "--quiet", "--only-binary", ":all:", ONNXSIM]
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


def model_file(name: str, exporter: Path | None) -> Path:
    path = CACHE / f"{name}.onnx"
    if not path.exists():
        python = exporter or environment("export", ROOT / "tests" / "validation" / "requirements.txt")
        print(f"exporting {name}", file=sys.stderr)
        if name in LANGUAGE_MODELS:
            subprocess.run([python, HERE / "export_llama.py", name, path], check=True)
        else:
            subprocess.run([python, HERE / "export_model.py", *map(str, MODELS[name]), path], check=True)
    return path


def run(command: Command) -> str:
    process = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, check=False)
    if process.returncode == TIMED_OUT_STATUS:
        raise Failed(f"stopped after {LIMIT_SECONDS} s")
    if process.returncode:
        raise Failed(f"failed with status {process.returncode}: {' '.join(process.stderr.split())[-200:]}")
    return process.stderr


def peak_bytes(command: Command) -> int:
    # A child's peak starts at its parent's, so the parent has to be smaller than Python.
    report = run(["time", "--quiet", "--format", "\n%M", "timeout", str(LIMIT_SECONDS), *command])
    return 1024 * int(report.split()[-1])


def times_of(command: Command, seconds: float) -> list[float]:
    times: list[float] = []
    while not times or sum(times) < seconds:
        start = time.perf_counter()
        run(command)
        times.append(time.perf_counter() - start)
    return times


def table(title: str, commands: dict[str, Command], seconds: float) -> dict[str, Cost]:
    print(f"\n{title:<40}{'median ms':>11}{'spread':>9}{'peak MiB':>10}{'runs':>6}", flush=True)
    peaks = {}
    for label, command in commands.items():
        try:
            peaks[label] = peak_bytes(command)  # which also warms the cache
        except Failed as failure:
            print(f"  {label:<38}{failure}")
    # The commands take turns, so that a slow spell of the machine falls on all of them.
    times: dict[str, list[float]] = {label: [] for label in peaks}
    for _ in range(ROUNDS):
        for label in peaks:
            times[label] += times_of(commands[label], seconds / ROUNDS)
    costs = {}
    for label, runs in times.items():
        cost = costs[label] = Cost(statistics.median(runs), max(runs) - min(runs), peaks[label], len(runs))
        figures = f"{1e3 * cost.seconds:11.1f}{1e3 * cost.spread:9.1f}{cost.peak_bytes / 2**20:10.1f}{cost.runs:6}"
        print(f"  {label:<38}{figures}")
    return costs


def meets(text: str, figure: float, bound: str, limit: float) -> bool:
    is_met = figure >= limit if bound == "at least" else figure <= limit
    print(f"  {'met' if is_met else 'MISSED':<7}{text}: {figure:.1f} ({bound} {limit})")
    return is_met


def meets_targets(costs: dict[str, Cost]) -> bool:
    # What is compared, the ratio's numerator and denominator, its unit, and its limit.
    targets = (
        ("inference, times quicker than onnx-tool", "onnx-tool", "inference", "seconds", "at least", 100),
        ("inference, times smaller than onnx-tool", "onnx-tool", "inference", "peak_bytes", "at least", 10),
        ("overview, times quicker than onnx-tool", "onnx-tool", "overview", "seconds", "at least", 50),
        ("planning, times the training analysis", "training, planned", "training", "seconds", "at most", 20),
    )
    verdicts = []
    for text, numerator, denominator, unit, bound, limit in targets:
        ratio = float("nan")
        if numerator in costs and denominator in costs:
            ratio = getattr(costs[numerator], unit) / getattr(costs[denominator], unit)
        verdicts.append(meets(text, ratio, bound, limit))
    return all(verdicts)


def node_count(python: Path, model: Path) -> int:
    program = "import onnx, sys; print(len(onnx.load(sys.argv[1], load_external_data=False).graph.node))"
    return int(subprocess.run([python, "-c", program, model], capture_output=True, check=True).stdout)


def language_meets_targets(binary: Path, python: Path, files: list[Path], seconds: float) -> bool:
    """`files` are those of LANGUAGE_MODELS."""
    times, nodes = [], [node_count(python, file) for file in files]
    for file, count in zip(files, nodes, strict=True):
        commands: dict[str, Command] = {"QLoRA": [binary, file, *FINE_TUNING], "overview": [binary, file]}
        costs = table(f"{file.name}, {count} nodes", commands, seconds)
        times.append({label: costs[label].seconds if label in costs else float("nan") for label in commands})
    small, large = times
    growth = max(large[label] / small[label] for label in small) / (nodes[1] / nodes[0])
    verdicts = [
        meets("7B, one scenario in ms", 1e3 * small["QLoRA"], "at most", 200),
        meets("7B, the overview in ms", 1e3 * small["overview"], "at most", 500),
        meets("70B, times the 7B's time for each node", growth, "at most", 1.5),
    ]
    return all(verdicts)


def half_the_training_peak(binary: Path, model: Path) -> str:
    report = subprocess.run([binary, model, *TRAINING, "--format", "json"], capture_output=True, check=True).stdout
    return str(json.loads(report)["results"][0]["peak_bytes"] // 2)


def processor() -> str:
    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    return names[0].partition(": ")[2] if names else platform.machine()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(MODELS)}, language")
    parser.add_argument("--binary", type=Path, default=ROOT / "build" / "onnx-mem")
    parser.add_argument("--also", type=Path, help="another build, whose times are shown but have no targets")
    parser.add_argument("--seconds", type=float, default=2, help="the least time to spend on each figure")
    parser.add_argument(
        "--exporter", type=Path, help="a Python that has PyTorch, timm and transformers, to save installing them"
    )
    options = parser.parse_args()
    names = options.names or [*MODELS, "language"]
    if unknown := set(names) - {*MODELS, "language"}:
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    if not shutil.which("time"):
        parser.error("GNU time is missing: install the package called time")
    binary = options.binary.resolve()
    if not binary.is_file():
        parser.error(f"{binary} does not exist: build it, or pass --binary")

    python = environment("peers", HERE / "requirements.txt")
    peers = ["onnx-tool", "onnx-tool arena", *(["onnxsim"] if install_onnxsim(python) else [])]
    files = [model_file(name, options.exporter) for name in names if name in MODELS]
    language_files = [model_file(name, options.exporter) for name in LANGUAGE_MODELS if "language" in names]
    print(f"{processor()}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}. Peers: {', '.join(peers)}")
    floors: dict[str, Command] = {
        "true": ["true"],
        "onnx-mem --version": [binary, "--version"],
        "Python, importing onnx": [python, "-c", "import onnx"],
    }
    if options.also:
        floors[f"{options.also} --version"] = [options.also, "--version"]
    table("only starting", floors, options.seconds)
    verdicts = []
    for file in files:
        budget = half_the_training_peak(binary, file)
        commands: dict[str, Command] = {
            "inference": [binary, file, "--mode", "inference", "--device", "t4"],
            "overview": [binary, file],
            "training": [binary, file, *TRAINING],
            "training, planned": [binary, file, *TRAINING, "--remat", "auto", "--budget", budget],
            **{peer: [python, HERE / "peers.py", peer, file] for peer in peers},
        }
        if options.also:
            commands |= {
                f"{job}, {options.also}": [options.also, *commands[job][1:]] for job in ("inference", "overview")
            }
        title = f"{file.name}, {file.stat().st_size / 2**20:.0f} MiB"
        verdicts.append(meets_targets(table(title, commands, options.seconds)))
    if language_files:
        verdicts.append(language_meets_targets(binary, python, language_files, options.seconds))
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
