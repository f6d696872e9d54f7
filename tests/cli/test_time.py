"""Step times, and the choices that they rank."""

import pytest
from program import result_of, run, run_json, sample

JOB = (sample("resnet50"), "--batch", 64, "--mode", "train")


def device_of(*arguments: object) -> dict:
    return result_of(*arguments)["devices"][0]


def test_mixed_precision_is_quicker_and_checkpoints_are_slower() -> None:
    plain, mixed, checkpointed = (
        device_of(*JOB, "--device", "t4", *flags)["step_seconds"]
        for flags in ((), ("--precision", "amp"), ("--remat", "blocks"))
    )
    assert mixed < 0.7 * plain
    assert 1.15 * plain < checkpointed < 1.4 * plain


@pytest.mark.parametrize("flags", ["--device tpu-v5e", "--device 16GiB", "--device t4 --replicas 2", "--device mi300x"])
def test_a_time_without_evidence_is_null(flags: str) -> None:
    device = device_of(*JOB, *flags.split())
    assert (device["step_seconds"], device["samples_per_second"]) == (None, None)


def test_a_quantized_base_has_no_time() -> None:
    flags = ("--mode", "train", "--lora", 8, "--base", "nf4", "--device", "t4")
    assert device_of(sample("vit_base"), *flags)["step_seconds"] is None


def test_the_rate_is_that_of_the_safe_batch() -> None:
    asked = device_of(*JOB, "--device", "l4")
    safe = device_of(sample("resnet50"), "--batch", asked["safe_batch"], "--mode", "train", "--device", "l4")
    assert asked["samples_per_second"] == pytest.approx(asked["safe_batch"] / safe["step_seconds"], rel=0.01)


def test_compare_labels_its_rates_as_estimates() -> None:
    text = run("compare", sample("resnet50"), sample("vit_base"), "--mode", "train", "--device", "t4").stdout
    assert "samples/s*" in text and "* an estimate" in text


def test_fit_ranks_by_time_and_keeps_other_results_apart() -> None:
    changes = run_json("fit", sample("efficientnet_b6"), "--input", "8x3x768x768", "--device", "t4")["changes"]
    effects = [change["effect"] for change in changes]
    assert effects == sorted(effects, key=["same result", "other result", "other hardware"].index)
    ratios = [change["time_ratio"] for change in changes if change["effect"] == "same result"]
    assert ratios == sorted(ratios) and ratios[0] < 1 < ratios[-1]
    assert "amp" in changes[0]["flags"]


def test_a_timed_plan_has_few_checkpoints() -> None:
    job = (sample("efficientnet_b6"), "--input", "8x3x768x768", "--mode", "train", "--precision", "amp")
    timed, untimed = (result_of(*job, "--remat", "auto", "--device", device)["remat"] for device in ("t4", "14912MiB"))
    assert len(timed["segments"]) < 20 < len(untimed["segments"])
