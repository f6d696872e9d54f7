"""Typed views of the program's JSON. Sizes are bytes."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias, overload

from .._errors import AnalysisError
from . import display

Json: TypeAlias = dict[str, Any]
Verdict: TypeAlias = Literal["fits", "tight", "no"]
Basis: TypeAlias = Literal["guess", "evidence", "hint", "user"]


def _fields_of(cls: Any, json: Json) -> Json:
    """Leaves out what a newer program has added."""
    return {each.name: json.get(each.name) for each in dataclasses.fields(cls)}


@dataclass(frozen=True)
class Device:
    """One device's verdict on one result. The batches are None when the model's batch cannot change.

    `peak_bytes` can differ from the result's, because devices run different attention kernels.
    """

    id: str
    name: str
    supported: bool
    replicas: int
    capacity_bytes: int
    required_bytes: int
    required_low_bytes: int
    required_high_bytes: int
    verdict: Verdict
    max_batch: int | None
    safe_batch: int | None
    peak_bytes: int
    compute_capability: float | None
    step_seconds: float | None  # an estimate, without data loading
    samples_per_second: float | None  # at the safe batch


@dataclass(frozen=True)
class Fact:
    """Something that a result rests on, and where it comes from."""

    statement: str
    basis: Basis


@dataclass(frozen=True)
class Script:
    """Where a whole program peaks, what holds that memory, and what would save some."""

    name: str
    phase: Literal["setup", "training", "validation"]
    file: str
    line: int
    growth_bytes_per_step: int
    lines: list[Json]
    changes: list[Json]


@dataclass(frozen=True, repr=False)
class Result:
    """One model at one size in one scenario. `json` holds every field that the program printed."""

    model: str
    inputs: dict[str, list[int]]
    batch: int | None
    resolution: list[int] | None
    label: str
    mode: str
    runtime: str
    precision: str
    exact: bool
    parameters: int
    trainable_parameters: int
    flops: int
    peak_bytes: int
    activation_peak_bytes: int
    at_peak: dict[str, int]
    peak_node: str
    peak_tensors: list[Json]
    by_module: dict[str, int]
    by_operator: dict[str, int]
    remat: Json
    devices: dict[str, Device]
    assumptions: list[str]
    json: Json
    depth: int | None  # of a volume, whose height and width are in `resolution`
    facts: list[Fact]
    script: Script | None

    @classmethod
    def from_json(cls, json: Json) -> Result:
        values = _fields_of(cls, {**json["scenario"], **json, "json": json})
        values["devices"] = {each["id"]: Device(**_fields_of(Device, each)) for each in json["devices"]}
        values["facts"] = [Fact(**_fields_of(Fact, each)) for each in json["facts"]]
        values["script"] = values["script"] and Script(**_fields_of(Script, json["script"]))
        for key in ("by_module", "by_operator"):
            values[key] = {part["name"]: part["bytes"] for part in json[key]}
        return cls(**values)

    @property
    def answer(self) -> str:
        """Whether it fits the first device, what it needs, and the safe batch, in a sentence."""
        return display.answer(self)

    def __repr__(self) -> str:
        return f"<Result {display.headline(self)}>"

    def _repr_html_(self) -> str:
        return display.result_html(self)


class Report(Sequence[Result]):
    """A result for each model, size, scenario and runtime, and the errors of the models that had none."""

    def __init__(self, json: Json) -> None:
        self.json = json
        self.results = [Result.from_json(result) for result in json["results"]]
        self.errors = [
            AnalysisError(error["message"], error.get("help") or "", error["model"]) for error in json.get("errors", ())
        ]

    @overload
    def __getitem__(self, index: int) -> Result: ...
    @overload
    def __getitem__(self, index: slice) -> list[Result]: ...
    def __getitem__(self, index: int | slice) -> Result | list[Result]:
        return self.results[index]

    def __len__(self) -> int:
        return len(self.results)

    def __repr__(self) -> str:
        lines = [*map(display.headline, self.results), *(f"{e.model!r}: {e.message!r}" for e in self.errors)]
        return "<Report\n" + "".join(f"  {line}\n" for line in lines) + ">"

    def _repr_html_(self) -> str:
        return display.report_html(self)


@dataclass(frozen=True)
class Change:
    """One way to use less memory, and the flags that ask for it."""

    flags: list[str]
    description: str
    cost: str
    peak_bytes: int
    required_bytes: int
    verdict: Verdict
    effect: Literal["same result", "other result", "other hardware"]
    time_ratio: float | None  # for each sample, over the time of the job as it was asked
    code: list[str]


@dataclass(frozen=True)
class Advice:
    """The answer of `fit`. `result` and `fits` describe the model as given, before any change."""

    result: Result
    fits: bool
    max_batch: int | None
    safe_batch: int | None
    max_resolution: list[int] | None
    changes: list[Change]
    json: Json = field(repr=False)
    max_tokens: int | None = None

    @classmethod
    def from_json(cls, json: Json) -> Advice:
        changes = [Change(**_fields_of(Change, change)) for change in json["changes"]]
        values: Json = {"result": Result.from_json(json["result"]), "changes": changes, "json": json}
        return cls(**_fields_of(cls, json) | values)

    def _repr_html_(self) -> str:
        return display.advice_html(self)


@dataclass(frozen=True)
class HtmlReport:
    """The interactive report: one page that needs no network."""

    html: str = field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.html, encoding="utf-8")

    def _repr_html_(self) -> str:
        return display.framed(self.html)
