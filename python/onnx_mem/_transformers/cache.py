"""Keeps exports by the content of the config, of the installed libraries and of the exporter."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import json
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from .._errors import ExportError
from .files import announce, cache_folder, drafting, key_of
from .request import Request
from .source import Source, find_source

_EXPORTER_FILES = ("_transformers/*.py", "_torch/**/*.py", "_torch/**/*.json")


def _installations(source: Source) -> list[object]:
    """The file that an import would read changes with each installation, and is quicker to find than a version."""
    libraries = ["torch", "onnx", "timm" if source.is_timm else "transformers", *(["peft"] if source.adapter else [])]
    found: list[object] = []
    for library in libraries:
        spec = importlib.util.find_spec(library)
        if not spec or not spec.origin:
            raise ExportError(
                f"reading this model from its config needs {library}, which is not installed\n"
                f"  help: pip install {' '.join(libraries)}"
            )
        found.append((spec.origin, os.stat(spec.origin).st_mtime_ns))
    return found


def _digest(*files: Path) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _folder_for(source: Source, request: Request, stem: str) -> Path:
    package = Path(__file__).parents[1]
    exporter = _digest(*sorted(file for pattern in _EXPORTER_FILES for file in package.glob(pattern)))
    model = key_of(source.settings, source.adapter, _installations(source), request.trust_remote_code, exporter)
    # Only an image among tokens needs an export for each resolution.
    resolution = request.resolution if request.is_exact or "vision_config" in source.settings else ()
    exact = (request.batch, request.tokens, request.inputs) if request.is_exact else ()
    return cache_folder() / model / key_of(stem, request.task, resolution, exact)


def _kept(folder: Path, stem: str, request: Request) -> Path | None:
    """An export whose lengths hold, and whose bytes are those that were written."""
    for manifest in sorted(folder.glob("*/manifest.json")):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            stored, path = json.loads(manifest.read_bytes()), manifest.with_name(f"{stem}.onnx")
            least, most = stored["recorded_for"]
            tokens = stored["longest"] if request.tokens is None else request.tokens or stored["typical"]
            if least <= tokens <= (most or tokens) and _digest(path) == stored["sha256"]:
                return path
    return None


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The libraries' advice is about running the model. Nothing but the file's path may reach stdout."""
    logging.disable(logging.WARNING)
    with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
        warnings.simplefilter("ignore")
        yield


def _export(folder: Path, stem: str, source: Source, request: Request) -> Path:
    from .models import build
    from .step import record

    loaded = build(source, request)
    announce(f"exporting {request.name} from its config, without weights (once)")
    least, most = loaded.lengths.recorded_for(request.tokens)
    path = folder / f"from-{least}-tokens" / f"{stem}.onnx"
    with drafting(path) as draft:
        record(loaded, request, draft)
        digest = _digest(draft)
    with drafting(path.with_name("manifest.json")) as draft:
        lengths = {"typical": loaded.lengths.typical, "longest": loaded.lengths.longest}
        draft.write_text(json.dumps({"recorded_for": [least, most], "sha256": digest, **lengths}))
    return path


def cached_export(request: Request) -> Path:
    with _quiet():
        source = find_source(request.name)
        # The file's name is what a report on the file itself calls the model.
        stem = re.sub(r"[^\w.-]", "_", os.path.basename(os.path.abspath(request.name)), flags=re.ASCII)[:64] or "model"
        folder = _folder_for(source, request, stem)
        # A repository's own code can change while its config does not.
        may_change = request.trust_remote_code and "auto_map" in source.settings
        if not may_change and (path := _kept(folder, stem, request)):
            return path
        try:
            return _export(folder, stem, source, request)
        except ExportError:
            raise
        except Exception as error:
            raise ExportError(
                f"cannot build it from its config: {type(error).__name__}: {error}\n"
                "  help: give a script that trains it to `onnx-mem run`, or the model to onnx_mem.from_torch"
            ) from error
