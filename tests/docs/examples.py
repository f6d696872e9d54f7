"""Runs the examples of a page or a notebook, and compares what they print with what it shows.

A `text` block after an `sh` or `python` block is its output. A line of `...` stands for lines that are left out.
"""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("ONNX_MEM_BINARY", ROOT / "build" / "onnx-mem"))
KERAS_PYTHON = ROOT / ".cache" / "keras-python" / "bin" / "python"
# packaging/smoke.sh tries an installation, and .ci/run calls ./dev.
SETS_UP = re.compile(r"python3 -m venv \S+ && |\S*pip install \S+ && |\.venv/bin/|^\./dev test$", re.MULTILINE)
END_OF_BLOCK = "\f"


@dataclass(frozen=True)
class Example:
    language: str
    code: str
    shown: str | None


def examples_of(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
        printed = ("".join(line for output in cell["outputs"] for line in output["text"]) for cell in cells)
        return [Example("python", "".join(cell["source"]), shown) for cell, shown in zip(cells, printed, strict=True)]
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return [
        Example(language, code, shown if next_language == "text" else None)
        for (language, code), (next_language, shown) in zip(blocks, [*blocks[1:], ("", "")], strict=False)
        if language in ("sh", "python")
    ]


def run(command, folder, statuses):
    path = os.pathsep.join([str(BINARY.parent), str(Path(sys.executable).parent), *os.get_exec_path()])
    environment = {**os.environ, "PATH": path, "PYTHONPATH": str(ROOT / "python"), "ONNX_MEM_BINARY": str(BINARY)}
    process = subprocess.run(command, cwd=folder, env=environment, capture_output=True, encoding="utf-8", check=False)
    assert process.returncode in statuses, f"{command}\n{process.stdout}{process.stderr}"
    return process.stdout


def run_shell(code, folder):
    lines = SETS_UP.sub("", code).replace("\\\n", " ").splitlines()
    commands = [line for line in lines if line and not line.startswith("#")]
    # `check` and `fit` exit with 1 where the answer is no.
    return "".join(
        run(["bash", "-c", line], folder, (0, 1) if re.match("onnx-mem (check|fit)", line) else (0,))
        for line in commands
    )


def outputs_of(examples, folder):
    """The Python blocks run first, in one process."""
    (folder / "samples").symlink_to(ROOT / "samples")
    script = f"\nprint(end={END_OF_BLOCK!r})\n".join(each.code for each in examples if each.language == "python")
    python = KERAS_PYTHON if "import keras" in script else sys.executable
    printed = iter(run([python, "-c", script], folder, (0,)).split(END_OF_BLOCK))
    return [next(printed) if each.language == "python" else run_shell(each.code, folder) for each in examples]


def is_shown_right(shown, output):
    pattern = "".join(r"(?:.*\n)*?" if line == "..." else re.escape(line) + "\n" for line in shown.splitlines())
    return re.fullmatch(pattern, output) is not None
