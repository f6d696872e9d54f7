"""Asks the program about a pretrained model, so that Python and the command line cannot disagree."""

from __future__ import annotations

import json
import os

from .._client import program
from .._client.flags import Option, to_flags
from .._client.results import Report
from .._errors import AnalysisError, ExportError

_NO_EXPORT = "no export: "  # in the words of app/commands/models.cpp


def from_transformers(
    name_or_folder: str | os.PathLike[str],
    /,
    *,
    revision: str | None = None,
    trust_remote_code: bool = False,
    **options: Option,
) -> Report:
    """Analyzes a pretrained model from its config alone: a hub id, a timm model's name, or a folder with a config.

    `options` are those of `analyze`, and lists in `batch=` and `tokens=` make a sweep. The default size is one sample,
    of 2048 tokens or of the model's maximum if that is lower. No weights are fetched, and the export is cached.
    """
    name = os.fspath(name_or_folder) + (f"@{revision}" if revision else "")
    flags = to_flags({**options, "trust_remote_code": trust_remote_code})
    try:
        report = Report(json.loads(program.run(["--format=json", *flags, "--", name])))
        if report.errors and not report.results:
            raise report.errors[0]
    except AnalysisError as error:
        if _NO_EXPORT in error.message:
            raise ExportError(str(error).replace(_NO_EXPORT, "")) from None
        raise
    return report
