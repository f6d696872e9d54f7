"""The cache's folder, and files that appear there only once they are complete."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .._errors import ExportError


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "onnx-mem").absolute()


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def announce(text: str) -> None:
    print(f"onnx-mem: {text}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Gives a file to write, which takes the place of `path` once it is complete."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".draft-", dir=path.parent)
    except OSError as error:
        raise ExportError(
            f"cannot write to {path.parent}: {error.strerror}\n  help: set XDG_CACHE_HOME to a writable folder"
        ) from error
    with scratch as folder:
        draft = Path(folder, path.name)
        yield draft
        draft.replace(path)
