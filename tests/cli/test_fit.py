import ast

import pytest
from program import result_of, run, run_json, sample, write_layer

TOO_LARGE = [sample("resnet50"), "--input", "256x3x224x224", "--mode", "train"]


def verdict_of(*arguments: object) -> str:
    return result_of(*arguments)["devices"][0]["verdict"]


def test_every_change_gives_what_it_promises() -> None:
    advice = run_json("fit", *TOO_LARGE, "--device", "t4")
    assert advice["fits"] is False
    assert advice["changes"][0]["verdict"] == "fits"
    for change in advice["changes"]:
        device = [] if "--device" in change["flags"] else ["--device", "t4"]
        result = result_of(*TOO_LARGE, *device, *change["flags"])
        assert (result["peak_bytes"], result["devices"][0]["verdict"]) == (change["peak_bytes"], change["verdict"])


def test_the_largest_resolution_is_at_the_edge() -> None:
    command = [sample("efficientnet_b0"), "--batch", 8, "--mode", "train", "--device", "p100"]
    side, _ = run_json("fit", *command)["max_resolution"]
    assert verdict_of(*command, "--resolution", side) == "fits"
    assert verdict_of(*command, "--resolution", side + 32) != "fits"


@pytest.mark.parametrize("held", ["batch", "resolution", "precision", "remat", "device"])
def test_a_held_setting_is_never_changed(held: str) -> None:
    def flags_offered(*options: str) -> set[str]:
        changes = run_json("fit", *TOO_LARGE, "--device", "t4", *options)["changes"]
        return {flag for change in changes for flag in change["flags"]}

    assert f"--{held}" in flags_offered() - flags_offered("--hold", held)


def test_a_model_that_fits_needs_no_change() -> None:
    advice = run_json("fit", write_layer(), "--device", "t4")
    assert (advice["fits"], advice["changes"]) == (True, [])


def test_the_status_is_1_when_nothing_fits() -> None:
    report = run("fit", write_layer(), "--device", "1MiB", "--hold", "device", status=1).stdout
    assert "No change that was tried is sure to make it fit" in report


def test_the_snippet_is_python_for_a_plan_within_the_budget() -> None:
    result = result_of(*TOO_LARGE, "--budget", "10GiB", "--device", "t4")
    assert result["peak_bytes"] <= 10 * 2**30
    (call,) = [node for node in ast.walk(ast.parse(result["remat"]["snippet"])) if isinstance(node, ast.Call)]
    assert ast.literal_eval(call.args[1]) == [segment["modules"] for segment in result["remat"]["segments"]]
