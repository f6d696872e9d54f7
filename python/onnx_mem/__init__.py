"""How much memory an ONNX model needs, without running it. A thin wrapper over the onnx-mem program."""

from . import _safe_path  # noqa: F401 - it has to run before any other import

TYPE_CHECKING = False  # type checkers take it for typing's, which is slow to import
if TYPE_CHECKING:
    from ._client.commands import analyze, compare, fit, html_report, run
    from ._client.results import Advice, Change, Device, Fact, HtmlReport, Report, Result, Script
    from ._errors import AnalysisError, ExportError, OnnxMemError, PlanError
    from ._keras.api import from_keras
    from ._torch.export.api import export, from_torch
    from ._torch.plans import AppliedPlan, apply_plan
    from ._torch.verify.api import verify
    from ._torch.verify.comparison import ModuleRow, Verification
    from ._transformers.api import from_transformers

__all__ = [
    "Advice",
    "AnalysisError",
    "AppliedPlan",
    "Change",
    "Device",
    "ExportError",
    "Fact",
    "HtmlReport",
    "ModuleRow",
    "OnnxMemError",
    "PlanError",
    "Report",
    "Result",
    "Script",
    "Verification",
    "analyze",
    "apply_plan",
    "compare",
    "export",
    "fit",
    "from_keras",
    "from_torch",
    "from_transformers",
    "html_report",
    "run",
    "verify",
]

# Each name is imported on first use, since the program starts this package for every answer about a pretrained model.
_MODULES = (
    "_errors",
    "_client.results",
    "_client.commands",
    "_transformers.api",
    "_keras.api",
    "_torch.plans",
    "_torch.export.api",
    "_torch.verify.comparison",
    "_torch.verify.api",
)


def __getattr__(name: str) -> object:
    from importlib import import_module

    for module in _MODULES if name in __all__ else ():
        if (found := getattr(import_module(f"{__name__}.{module}"), name, None)) is not None:
            globals()[name] = found
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
