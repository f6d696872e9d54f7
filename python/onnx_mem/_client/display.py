"""Draws results for a notebook. There are no scripts, so the output survives in a saved or shared notebook."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .results import Advice, Device, Json, Report, Result, Script

# Middle tones, which can be read on light and dark themes.
_KIND_COLORS = {"weights": "#8492a6", "optimizer": "#9b7ad6", "gradients": "#e8973a", "activations": "#3584dd"}
_VERDICT_STYLES = {"fits": ("✓", "#2a9d5c"), "tight": ("~", "#b98511"), "no": ("✗", "#dc4c48")}
_VERDICT_WORDS = {"fits": "Fits", "tight": "Tight", "no": "Does not fit"}
_BAR_PIXELS = 160
_SHOWN_LINES = 5


def size(byte_count: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if byte_count >= 2**power:
            value = byte_count / 2**power
            return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"
    return f"{byte_count} B"


def _inputs(result: Result) -> str:
    if result.script:
        return f"batch {result.batch}" if result.batch else "its own sizes"
    return ", ".join("x".join(map(str, shape)) or "scalar" for shape in result.inputs.values())


def _peak(result: Result) -> str:
    return ("" if result.exact else "at most ") + size(result.peak_bytes)


def headline(result: Result) -> str:
    return f"{result.model!r} at {_inputs(result)}, {result.label} ({result.runtime}): peak {_peak(result)}"


def answer(result: Result) -> str:
    """The sentence that the terminal's report opens with, for the first device."""
    device = next(iter(result.devices.values()))
    text = (
        f"{_VERDICT_WORDS[device.verdict]} on {device.id}: it needs about {size(device.required_bytes)}"
        f" of {size(device.capacity_bytes)}."
    )
    if device.safe_batch is not None:
        text += f" The safe batch is {device.safe_batch}." if device.safe_batch else " No batch is safe."
    if not device.supported:
        text += " But the device lacks this precision."
    host = result.json.get("host")
    if host and all(choice["verdict"] not in (None, "fits") for choice in host["choices"]):
        text += " The host's RAM may not be enough."
    return text


def _table(headings: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """Headings are text, and cells are HTML."""
    head = "".join(f"<th>{escape(heading)}</th>" for heading in headings)
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def _marked(verdict: str, text: str) -> str:
    mark, color = _VERDICT_STYLES[verdict]
    return f'<span style="color:{color};white-space:nowrap">{escape(text)} {mark}</span>'


def _bar(result: Result, full: int) -> str:
    parts = "".join(
        f'<div title="{kind} {size(result.at_peak[kind])}" style="background:{color};'
        f'width:{_BAR_PIXELS * result.at_peak[kind] / max(1, full):.1f}px"></div>'
        for kind, color in _KIND_COLORS.items()
    )
    return f'<div style="display:flex;height:12px">{parts}</div>'


def _swatch(kind: str) -> str:
    return f'<span style="color:{_KIND_COLORS[kind]}">■</span> {kind}'


def _safe_batch(device: Device | None) -> str:
    if device is None:
        return ""
    if not device.supported:
        return "n/a"
    return _marked(device.verdict, "" if device.safe_batch is None else str(device.safe_batch))


def _device_row(device: Device) -> list[str]:
    if not device.supported:
        return [escape(device.name), "lacks this precision", size(device.capacity_bytes), ""]
    required = _marked(device.verdict, size(device.required_bytes))
    return [escape(device.name), required, size(device.capacity_bytes), _safe_batch(device)]


def _assumed(results: Iterable[Result]) -> str:
    lines = dict.fromkeys(
        line
        for result in results
        for line in (*(other["description"] for other in result.json["alternatives"]), *result.assumptions)
    )
    return "<ul>" + "".join(f"<li>{escape(line)}</li>" for line in lines) + "</ul>"


def _script_html(script: Script | None) -> str:
    if script is None:
        return ""

    def place(item: Json) -> str:
        return escape(f"{item['file']}:{item['line']}")

    holders = (
        [size(each["bytes"]), place(each), f"<code>{escape(each['source'])}</code>"]
        for each in script.lines[:_SHOWN_LINES]
    )
    changes = "".join(
        f"<li>{place(each)} {escape(each['finding'])}: {escape(each['remedy'])} saves {size(each['saves_bytes'])}</li>"
        for each in script.changes
    )
    return f"<p>The peak is in {script.phase}.</p>{_table(('at the peak', 'made by', ''), holders)}<ul>{changes}</ul>"


def result_html(result: Result) -> str:
    kinds = " &nbsp; ".join(f"{_swatch(kind)} {size(result.at_peak[kind])}" for kind in _KIND_COLORS)
    devices = _table(("device", "needs", "usable", "safe batch"), map(_device_row, result.devices.values()))
    return (
        f"<div><p><b>{escape(answer(result))}</b></p><p>{escape(result.model)} at {_inputs(result)}, {escape(result.label)}: "
        f"peak <b>{_peak(result)}</b> at <code>{escape(result.peak_node)}</code></p>"
        f"{_bar(result, result.peak_bytes)}<p>{kinds}</p>{devices}"
        f"{_script_html(result.script)}{_assumed([result])}</div>"
    )


def report_html(report: Report) -> str:
    errors = "".join(f"<p><b>{escape(error.model or '')}</b>: {escape(str(error))}</p>" for error in report.errors)
    if len(report) == 1:
        return result_html(report[0]) + errors
    devices = {device.id: device.name for result in report for device in result.devices.values()}
    full = max((result.peak_bytes for result in report), default=0)
    rows = (
        [
            *map(escape, (result.model, _inputs(result), result.label, result.runtime, _peak(result))),
            _bar(result, full),
            *(_safe_batch(result.devices.get(device)) for device in devices),
        ]
        for result in report
    )
    table = _table(("model", "input", "scenario", "runtime", "peak", "", *devices.values()), rows)
    legend = " &nbsp; ".join(map(_swatch, _KIND_COLORS))
    return (
        f"<div>{table}<p>{legend}. Under each device: the safe batch, and the verdict at this size.</p>"
        f"{errors}<details><summary>Assumed</summary>{_assumed(report)}</details></div>"
    )


def advice_html(advice: Advice) -> str:
    rows = (
        [
            escape(change.description),
            f"<code>{escape(' '.join(change.flags))}</code>",
            escape(str(change.cost)),
            "" if change.time_ratio is None else f"about {change.time_ratio:.2f}x",
            change.effect,
            _marked(change.verdict, size(change.required_bytes)),
        ]
        for change in advice.changes
    )
    return result_html(advice.result) + (
        _table(("change", "flags", "cost", "time", "gives", "needs"), rows) if advice.changes else ""
    )


def framed(page: str) -> str:
    """A frame keeps the page's styles and scripts apart from the notebook's."""
    return f'<iframe sandbox="allow-scripts" style="width:100%;height:900px;border:0" srcdoc="{escape(page)}"></iframe>'
