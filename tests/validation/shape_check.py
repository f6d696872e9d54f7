"""Judges the answer of `onnx-mem tensors` against recorded types and shapes. Standard library only.

A record has the `dtype` and `shape` of a tensor, or the `kind` of a container and the shapes of its `elements`.
It may also have `bytes`, and `bounded: false` where the size does not depend on data, so that only the size will do.
"""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import harness
from harness import Json, NoAnswer


class Outcome(enum.Enum):
    EXACT = "exact"
    BOUND = "bound"
    REFUSED = "refused"
    WRONG = "wrong"


@dataclass(frozen=True)
class Judgement:
    outcome: Outcome
    detail: str = ""


def _covers(claimed: Sequence[int], real: Sequence[int], exact: bool) -> bool:
    if exact:
        return list(claimed) == list(real)
    return len(claimed) == len(real) and math.prod(claimed) >= math.prod(real)


def _agrees(listed: Json, real: Json) -> bool:
    exact = listed["exact"]
    if not exact and not real.get("bounded", True):
        return False
    if "bytes" in real and (listed["bytes"] != real["bytes"] if exact else listed["bytes"] < real["bytes"]):
        return False
    if listed.get("kind", "tensor") != real.get("kind", "tensor"):
        return False
    if "shape" in real:
        return listed["dtype"] == real["dtype"] and _covers(listed["shape"], real["shape"], exact)
    if "elements" in real:
        claimed, elements = listed["elements"], real["elements"]
        enough = len(claimed) == len(elements) if exact else len(claimed) >= len(elements)
        return enough and all(_covers(a, b, exact) for a, b in zip(claimed, elements, strict=False))
    return True


def _describe(value: Json) -> str:
    keys = ("kind", "dtype", "shape", "elements", "bytes")
    return " ".join(str(value[key]) for key in keys if key in value) + (
        "" if value.get("exact", True) else " (a bound)"
    )


def compare(answer: Json, records: dict[str, Json]) -> Judgement:
    if not records:
        return Judgement(Outcome.WRONG, "nothing is recorded to compare with")
    listed = {tensor["name"]: tensor for tensor in harness.field(answer, "tensors")}
    for name, real in records.items():
        if name not in listed:
            return Judgement(Outcome.WRONG, f"{name} is not listed")
        try:
            if not _agrees(listed[name], real):
                return Judgement(Outcome.WRONG, f"{name} is {_describe(listed[name])}, really {_describe(real)}")
        except KeyError as key:
            return Judgement(Outcome.WRONG, f"{name} is listed without {key}")
    bounds = [name for name in records if not listed[name]["exact"]]
    return Judgement(Outcome.BOUND, f"{len(bounds)} from {bounds[0]} on") if bounds else Judgement(Outcome.EXACT)


def judge(binary: Path, model: Path, flags: Sequence[str], records: dict[str, Json]) -> Judgement:
    """A crash counts as wrong. A refusal's detail is the whole diagnostic."""
    try:
        return compare(harness.ask(binary, "tensors", model, *flags), records)
    except NoAnswer as failure:
        return Judgement(Outcome.REFUSED, str(failure)) if failure.refused else Judgement(Outcome.WRONG, failure.line())


def require_name(judgement: Judgement, names: Sequence[str]) -> Judgement:
    """A refusal helps only if it says where: it must quote one of `names`, the graph's nodes and tensors."""
    if judgement.outcome is not Outcome.REFUSED:
        return judgement
    words = {word.strip("'\"`,.:;()[]") for word in judgement.detail.split()}
    # Without quotes, a name such as 27 or output could as well be part of the sentence.
    if any(f"`{name}`" in judgement.detail or (name in words and not name.isalnum()) for name in names):
        return judgement
    return Judgement(Outcome.WRONG, f"refused without naming a node: {judgement.detail}")


def report(case: str, judgement: Judgement, *, verbose: bool) -> None:
    if verbose or judgement.outcome in (Outcome.REFUSED, Outcome.WRONG):
        print(f"{case}: {judgement.outcome.value} {' '.join(judgement.detail.split())[:280]}".rstrip(), flush=True)
