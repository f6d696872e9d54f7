"""One function for each of the program's commands."""

from __future__ import annotations

import json
import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from .._errors import AnalysisError
from . import program
from .flags import Option, to_flags
from .results import Advice, HtmlReport, Report

if TYPE_CHECKING:
    from onnx import ModelProto

Model: TypeAlias = "str | os.PathLike[str] | ModelProto"

_UNKNOWN_INPUT = re.compile(r"the model has no input `(.+)`")
_SIZE_OPTIONS = ("batch", "resolution", "tokens", "dim")


def scratch_file(folder: str, name: str) -> Path:
    """A new path in `folder`. The file's name is all that tells models apart in a report."""
    stem = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:64] or "model"
    path, copies = Path(folder, f"{stem}.onnx"), 1
    while path.exists():
        copies += 1
        path = Path(folder, f"{stem}-{copies}.onnx")
    return path


def _as_argument(model: Model, folder: str) -> str:
    if isinstance(model, str | os.PathLike):
        path = os.fspath(model)
        # Otherwise a file called "check" or "-a.onnx" would be read as a command or an option.
        return os.path.join(".", path) if path.startswith("-") or path.isalpha() else path
    if not hasattr(model, "SerializeToString"):
        raise TypeError(f"expected a path or an onnx.ModelProto, not {type(model).__name__}; see also from_torch()")
    file = scratch_file(folder, model.graph.name)
    file.write_bytes(model.SerializeToString())
    return str(file)


def _listed_inputs(path: str, sizes: Mapping[str, Option]) -> dict[str, list[int]]:
    return Report(json.loads(program.run(["--format=json", path, "--mode=inference", *to_flags(sizes)])))[0].inputs


def _without_derived_inputs(path: str, options: Mapping[str, Option], refusal: AnalysisError) -> dict[str, Option]:
    """A recording computes some inputs' shapes from the others'. One may be named all the same, at that shape."""
    named = options.get("input")
    if not isinstance(named, Mapping):
        raise refusal
    kept, error = dict(named), refusal
    while (unknown := _UNKNOWN_INPUT.fullmatch(error.message)) and unknown[1] in kept:
        del kept[unknown[1]]
        try:
            listed = _listed_inputs(path, {name: options.get(name) for name in _SIZE_OPTIONS} | {"input": kept})
            break
        except AnalysisError as next_error:
            error = next_error
    else:
        raise refusal
    for name in named.keys() - kept.keys():
        if name not in listed:
            raise AnalysisError(f"the model has no input `{name}`", refusal.help)
        if to_flags({"input": named[name]}) != to_flags({"input": listed[name]}):
            shape = "x".join(map(str, listed[name]))
            raise AnalysisError(f"input `{name}` follows the others, which make it {shape}", "leave its size out")
    return {**options, "input": kept}


def _run_on(command: list[str], paths: list[str], options: Mapping[str, Option]) -> str:
    try:
        return program.run([*command, *paths, *to_flags(options)])
    except AnalysisError as refusal:
        if len(paths) != 1:
            raise
        options = _without_derived_inputs(paths[0], options, refusal)
    return program.run([*command, *paths, *to_flags(options)])


def run_in(folder: str, command: list[str], models: Iterable[Model], options: Mapping[str, Option]) -> str:
    """Runs a command, with `folder` for models that are not files yet. The folder's name is kept out of the answer."""
    paths = [_as_argument(model, folder) for model in models]
    prefix = os.path.join(folder, "")
    try:
        return _run_on(command, paths, options).replace(prefix, "")
    except AnalysisError as error:
        raise AnalysisError(error.message.replace(prefix, ""), error.help.replace(prefix, "")) from None


def _run(command: list[str], models: Iterable[Model], options: Mapping[str, Option]) -> str:
    with tempfile.TemporaryDirectory(prefix="onnx-mem-") as folder:
        return run_in(folder, command, models, options)


def analyze(model: Model, /, **options: Option) -> Report:
    """Analyzes one model: the scenario that `mode=` names, or else an overview of the usual ones.

    Each option is a flag of the program: `no_reuse=True` is `--no-reuse`, and `dim={"n": 8}` is `--dim n=8`.
    """
    return Report(json.loads(_run(["--format=json"], [model], options)))


def compare(*models: Model, **options: Option) -> Report:
    """Analyzes models side by side. Lists in `batch=` and `resolution=` make a sweep.

    A model that fails is listed in the report's `errors`. Only when all of them fail is the first error raised.
    """
    report = Report(json.loads(_run(["compare", "--format=json"], models, options)))
    if report.errors and not report.results:
        raise report.errors[0]
    return report


def fit(model: Model, /, *, device: str, **options: Option) -> Advice:
    """What to change so that the model fits on `device`, the quickest change first."""
    return Advice.from_json(json.loads(_run(["fit", "--format=json"], [model], {"device": device, **options})))


def run(script: str | os.PathLike[str], /, *arguments: object, **options: Option) -> Report:
    """Runs a training script or notebook without a GPU, and analyzes it whole. For a module, start with "-m".

    `arguments` are the script's own, and `options` those of `analyze`. This runs the script's code, and is no sandbox.
    """
    words = ["--format=json", *to_flags(options), os.fspath(script), *map(str, arguments)]
    return Report(json.loads(program.run_script(words)))


def html_report(*models: Model, **options: Option) -> HtmlReport:
    """The interactive report: of `analyze` for one model at one size, and otherwise of `compare`."""
    sizes = to_flags({name: options.get(name) for name in ("batch", "resolution")})
    several = len(models) != 1 or any("," in flag for flag in sizes)
    return HtmlReport(_run(["compare", "--format=html"] if several else ["--format=html"], models, options))
