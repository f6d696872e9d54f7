"""Finds the onnx-mem program and runs it."""

import contextlib
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence

from .._errors import AnalysisError, OnnxMemError

_NAME = "onnx-mem"
_OVER_BUDGET = 1
_REFUSED = 2
_SHOWN_LINES = 30


@functools.cache
def _installed_with_package() -> str | None:
    import importlib.metadata  # slow to import, and a cached export has no use for it

    # A notebook's kernel often lacks its environment's bin folder in PATH, so ask the installer's record.
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files(_NAME) or ():
            if file.name in (_NAME, f"{_NAME}.exe") and os.path.isfile(path := str(file.locate())):
                return path
    return None


def _in_path() -> str | None:
    # On Windows, a search for the bare name would start in the current folder.
    name = f"{_NAME}.exe" if os.name == "nt" else _NAME
    found = (shutil.which(os.path.join(folder, name)) for folder in os.get_exec_path() if os.path.isabs(folder))
    return next(filter(None, found), None)


def find_program() -> str:
    program = os.environ.get("ONNX_MEM_BINARY") or _installed_with_package() or _in_path()
    if not program:
        raise OnnxMemError("cannot find the onnx-mem program: install the wheel, or set ONNX_MEM_BINARY")
    return program


def _refusal(diagnostics: str) -> AnalysisError:
    message, *remedies = re.split(r"\n\s*help: ", diagnostics.strip())
    return AnalysisError(message.removeprefix("error: "), "\n".join(remedies))


def _ended(arguments: Sequence[str]) -> tuple[int, str, str]:
    """The program finds this Python first, for exports and scripts. What it announces is passed on as it comes."""
    command, lines = [find_program(), *arguments], []
    environment = {**os.environ, "PATH": os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])}
    try:
        # subprocess.run would kill the program after Ctrl-C, before it has removed its scratch files.
        with (
            tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output,
            subprocess.Popen(
                command, stdout=output, stderr=subprocess.PIPE, env=environment, encoding="utf-8", errors="replace"
            ) as process,
        ):
            for line in process.stderr or ():
                if line.startswith(f"{_NAME}: "):
                    print(line, end="", file=sys.stderr, flush=True)
                else:
                    lines.append(line)
            status = process.wait()
            output.seek(0)
            return status, output.read(), "".join(lines)
    except OSError as error:
        raise OnnxMemError(f"cannot run {command[0]}: {error.strerror}") from error


def _answer(status: int, output: str, diagnostics: str) -> str:
    if status in (0, _OVER_BUDGET, _REFUSED) and output:
        return output
    if status == _REFUSED:
        raise _refusal(diagnostics)
    raise OnnxMemError(f"{find_program()} ended with status {status} and no result: {diagnostics.strip()}")


def run(arguments: Sequence[str]) -> str:
    """The program's standard output. A refusal that still printed results, as `compare` does, is not an exception."""
    return _answer(*_ended(arguments))


def run_script(arguments: Sequence[str]) -> str:
    """Like `run`. The script's last lines follow the cause of a refusal."""
    status, output, diagnostics = _ended(["run", *arguments])
    printed, _, cause = f"\n{diagnostics}".rpartition("\nerror: ")
    try:
        return _answer(status, output, cause)
    except AnalysisError as error:
        last_lines = printed.strip().splitlines()[-_SHOWN_LINES:]
        raise AnalysisError("\n".join([error.message, *last_lines]), error.help) from None
