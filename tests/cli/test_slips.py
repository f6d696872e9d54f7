"""Slips that could be misread are refused, or read as they were meant."""

from pathlib import Path

import pytest
from program import error_of, result_of, run, sample, write_layer, write_model

CHOICES = """g (int64[batch,4,sequence] input_ids) => (y) <float[100,8] table = {}> { y = Gather(table, input_ids) }"""
CARD = '[[device]]\nid = "lab"\nusable_mib = 8000\n'


def test_tokens_are_the_last_axis_of_ids_of_rank_3() -> None:
    result = result_of(write_model("net.onnx", CHOICES), "--tokens", 50, "--mode", "inference", "--device", "t4")
    assert result["inputs"] == {"input_ids": [1, 4, 50]}


def test_a_thousands_separator_is_no_sweep() -> None:
    assert "1024" in error_of(write_model("net.onnx", CHOICES), "--tokens", "1,024")


@pytest.mark.parametrize(("content", "words"), [(CARD + "capability = 75", "7.5"), (CARD + CARD, "`lab`")])
def test_a_device_file_with_a_slip_is_refused(content: str, words: str) -> None:
    Path("cards.toml").write_text(content)
    assert words in error_of(write_layer(), "--device-file", "cards.toml", "--device", "lab")


@pytest.mark.parametrize("devices", ["l4,40GiB", "40GiB,l4"])
def test_a_limit_holds_on_every_device(devices: str) -> None:
    job = ("--mode", "train", "--precision", "bf16", "--batch", 32, "--resolution", 384)
    run("check", sample("vit_base"), *job, "--limit", "7GiB", "--device", devices, status=1)


def test_init_takes_a_folder() -> None:
    write_layer("models/net.onnx")
    run("init", "models")
    assert "models/net.onnx" in run("check").stdout


def test_check_does_not_write_its_report_over_the_baseline() -> None:
    write_layer()
    run("init")
    run("check", "--update-baseline")
    before = Path("onnx-mem-baseline.json").read_bytes()
    error_of("check", "--output", "onnx-mem-baseline.json")
    assert Path("onnx-mem-baseline.json").read_bytes() == before


def test_a_refusal_for_a_fixed_batch_says_so() -> None:
    graph = """g (float[2,4] x) => (y) <int64[1] first = {0}, float[8,3] w = {}, int64[2] flat = {1,8}> {
        joined = Reshape(x, flat)  y = MatMul(joined, w) }"""
    assert "fixed at" in error_of(write_model("net.onnx", graph), "--batch", 3, "--mode", "inference")
