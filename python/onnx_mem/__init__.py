"""How much memory an ONNX model needs, without running it. A thin wrapper over the onnx-mem program."""

from ._commands import analyze, compare, fit, html_report
from ._errors import AnalysisError, OnnxMemError, PlanError
from ._export import from_torch
from ._plan import AppliedPlan, apply_plan
from ._results import Advice, Change, Device, HtmlReport, Report, Result

__all__ = [
    "Advice",
    "AnalysisError",
    "AppliedPlan",
    "Change",
    "Device",
    "HtmlReport",
    "OnnxMemError",
    "PlanError",
    "Report",
    "Result",
    "analyze",
    "apply_plan",
    "compare",
    "fit",
    "from_torch",
    "html_report",
]
