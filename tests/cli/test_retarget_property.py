"""A model that is baked at one size and asked for at another is answered as if it had been exported again, or refused.
Where the file can be read in several ways, a bound on each tensor is an answer too.

`-k KIND` runs one kind, and `-s` shows its counts. RETARGET_SEEDS chooses other seeds: `17`, or a range as in `0-999`.
"""

import json
import math
import os
import subprocess
from dataclasses import dataclass

import pytest
from generic_models import KINDS, Case, draw_case
from program import BINARY, write_model

LEAST_SHARE_ANSWERED = 0.6
# A share of fewer cases than this says little.
FEWEST_CASES_FOR_A_SHARE = 10


@dataclass(frozen=True)
class Trial:
    seed: int
    case: Case
    outcome: str
    detail: str = ""

    def __str__(self) -> str:
        return f"seed {self.seed}, {' '.join(flags_of(self.case))}\n{self.detail}\n{self.case.exported.text()}"


def seeds() -> range:
    first, _, last = os.environ.get("RETARGET_SEEDS", "0-39").partition("-")
    return range(int(first), int(last or first) + 1)


def flags_of(case: Case) -> list[str]:
    return [part for x in case.rebuilt.inputs for part in ("--input", f"{x.name}:{'x'.join(map(str, x.shape))}")]


def first_mistake(case: Case, answer: str) -> str | None:
    if not case.answerable:
        return "it is answered, but at this size the model has other nodes or weights"
    listed = {tensor["name"]: tensor for tensor in json.loads(answer)["tensors"]}
    is_guessed = any("had a side of 1" in each for each in json.loads(answer)["assumptions"])
    for real in [*case.rebuilt.inputs, *case.rebuilt.weights, *case.rebuilt.computed]:
        if real.name not in listed:
            if real.name in case.rebuilt.constants:  # folded into another
                continue
            return f"{real.name} is not listed"
        if not listed[real.name]["exact"] and is_guessed:
            if math.prod(listed[real.name]["shape"]) < math.prod(real.shape):
                return f"{real.name} is bounded by {listed[real.name]['shape']}, really {list(real.shape)}"
            continue
        if listed[real.name]["shape"] != list(real.shape):
            return f"{real.name} is {listed[real.name]['shape']}, really {list(real.shape)}"
        if not listed[real.name]["exact"]:
            return f"{real.name} is marked as a bound, but does not depend on data"
    return None


def retarget(kind: str, seed: int) -> Trial:
    case = draw_case(kind, seed)
    model = write_model(f"{kind}_{seed}.onnx", case.exported.text())
    # Without --no-reuse, a body lists only one of the tensors that share a buffer.
    command = [BINARY, "tensors", model, *flags_of(case), "--no-reuse", "--format", "json"]
    process = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=60, check=False)
    if process.returncode == 2:
        return Trial(seed, case, "refused" if case.answerable else "rightly refused", process.stderr.strip())
    if process.returncode != 0:
        return Trial(seed, case, "wrong", f"exit status {process.returncode}: {process.stderr}")
    mistake = first_mistake(case, process.stdout)
    return Trial(seed, case, "wrong", mistake) if mistake else Trial(seed, case, "right")


def fail_with_smallest(problem: str, trials: list[Trial]) -> None:
    smallest = min(trials, key=lambda trial: len(trial.case.exported.computed))
    pytest.fail(f"{problem}: seeds {[trial.seed for trial in trials]}. The smallest is {smallest}", pytrace=False)


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_size_is_right_or_refused(kind: str) -> None:
    trials: dict[str, list[Trial]] = {"right": [], "refused": [], "rightly refused": [], "wrong": []}
    for seed in seeds():
        trial = retarget(kind, seed)
        trials[trial.outcome].append(trial)
    print(f"\n{kind}: {', '.join(f'{len(found)} {outcome}' for outcome, found in trials.items())}")
    if trials["wrong"]:
        fail_with_smallest("wrong", trials["wrong"])
    answerable = len(trials["right"]) + len(trials["refused"])
    if answerable >= FEWEST_CASES_FOR_A_SHARE and len(trials["right"]) < LEAST_SHARE_ANSWERED * answerable:
        fail_with_smallest("too many are refused", trials["refused"])


@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        pytest.param("windows", 1070, id="one window of a map that was in smaller windows before"),
        pytest.param("recurrent_cache", 1137, id="swapped sides through a node that changes the rank"),
        pytest.param("chained", 3056, id="a map of one window becomes the sequence of a single head"),
        pytest.param("channel_shuffle", 2064, id="the height of one pixel grows behind another axis of 1"),
        pytest.param("padding", 2004, id="twice the batch and half the windows are as many as before"),
        pytest.param("chained", 5021, id="a side of one window is merged into the batch, and parted again"),
        pytest.param("merged_into_batch", 5096, id="a height of one pixel stays in its sequence"),
        pytest.param("inside_if", 5101, id="a class token where the height has the batch's two sizes"),
        pytest.param("merged_into_batch", 57, id="of two sides of one pixel only the height grows"),
        pytest.param("merged_into_batch", 5146, id="a sequence of one token when its single head is merged"),
        pytest.param("attention_pooling", 73, id="as many pixels as before beside a class token"),
        pytest.param("recurrent_cache", 118, id="as many pixels as before through a recurrent layer"),
        pytest.param("batch_in_groups", 6092, id="one channel for each sample, and a side with the batch's sizes"),
        pytest.param("padding", 20197, id="only the width of one padded window grows"),
        pytest.param("pixel_shuffle", 30299, id="a height of one pixel that does not join the batch is a bound"),
        pytest.param("pixel_shuffle", 2011, id="a side that was merged from 3x2 is split as 2x3"),
    ],
)
def test_a_rare_case_is_right(kind: str, seed: int) -> None:
    trial = retarget(kind, seed)
    assert trial.outcome == "right", str(trial)


@pytest.mark.parametrize(("size", "is_guessed"), [("1x1x32x16", True), ("4x1x8x8", False)])
def test_placing_a_side_that_was_one_pixel_is_a_printed_guess(size: str, is_guessed: bool) -> None:
    model = write_model(
        "pixel.onnx",
        """g (float[1,1,8,8] image) => (float[1,1,2] tokens) <float[2,1,8,8] kernel = {}, int64[3] target = {1,2,1}> {
          pixel = Conv <strides = [8, 8]> (image, kernel)
          flat = Reshape(pixel, target)
          tokens = Transpose <perm = [0, 2, 1]> (flat)
        }""",
    )
    command = [BINARY, model, "--input", size, "--mode", "inference", "--device", "t4", "--format", "json"]
    (result,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["results"]
    guesses = [fact["statement"] for fact in result["facts"] if fact["basis"] == "guess"]
    assert any("had a side of 1" in guess for guess in guesses) == is_guessed
