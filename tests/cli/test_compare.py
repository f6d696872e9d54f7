import csv

from program import KIB, result_of, run, run_json, sample, write_layer, write_model

INFERENCE = ["--mode", "inference", "--device", "t4"]


def test_two_models_get_a_ratio_and_a_difference_by_module() -> None:
    lines = run("compare", write_layer("a.onnx"), write_layer("b.onnx", 512), *INFERENCE).stdout.splitlines()
    rows = {line.split()[0]: " ".join(line.split()) for line in lines if line}
    assert "515 KiB 2.00" in rows["b.onnx"]  # against 258 KiB
    assert rows["fc"] == "fc 257 KiB 514 KiB +257 KiB"


def test_without_a_mode_both_are_compared() -> None:
    results = run_json("compare", write_layer("a.onnx"), write_layer("b.onnx"), "--device", "t4")["results"]
    assert [(result["model"], result["scenario"]["mode"]) for result in results] == [
        ("a.onnx", "inference"),
        ("a.onnx", "train"),
        ("b.onnx", "inference"),
        ("b.onnx", "train"),
    ]


def test_a_sweep_equals_separate_runs() -> None:
    model = sample("efficientnet_b0")
    swept = run_json("compare", model, "--batch", "1,4", "--resolution", "64,96x128", *INFERENCE)["results"]
    sizes = [(batch, size) for size in ("64", "96x128") for batch in (1, 4)]
    assert swept == [result_of(model, "--batch", batch, "--resolution", size, *INFERENCE) for batch, size in sizes]


def test_a_model_that_fails_does_not_lose_the_other_rows() -> None:
    process = run("compare", "absent.onnx", write_layer(), *INFERENCE, "--format", "csv", status=2)
    rows = {row["model"]: row for row in csv.DictReader(process.stdout.splitlines())}
    assert rows["net.onnx"]["peak_bytes"] == str(258 * KIB)
    assert "cannot read the file" in rows["absent.onnx"]["error"]
    assert "absent.onnx" in process.stderr


def test_a_file_name_stays_text_in_a_spreadsheet_and_in_markdown() -> None:
    model = write_layer("=1+1|<b>.onnx")
    (row,) = csv.DictReader(run("compare", model, *INFERENCE, "--format", "csv").stdout.splitlines())
    assert row["model"] == "'" + model
    assert r"| =1+1\|\<b\>.onnx |" in run("compare", model, *INFERENCE, "--format", "markdown").stdout


def test_an_ensemble_shares_its_input_and_nothing_else() -> None:
    result = result_of(write_layer("a.onnx"), write_layer("b.onnx", 512), *INFERENCE)
    assert result["at_peak"]["weights"] == (256 + 512) * KIB
    assert result["at_peak"]["activations"] == (1 + 1 + 2) * KIB  # x once, and both outputs


def test_one_member_of_an_ensemble_can_be_frozen() -> None:
    members = [write_layer("a.onnx"), write_layer("b.onnx", 512)]
    result = result_of(*members, "--mode", "train", "--device", "t4", "--freeze", "members.0")
    assert result["trainable_parameters"] == 256 * 512


def test_an_ensemble_lists_inputs_that_share_only_a_name() -> None:
    wide = write_model("wide.onnx", "g (float[1,8] x) => (y) { y = Relu(x) }")
    inputs = result_of(write_layer(), wide, "--mode", "inference", "--device", "t4")["inputs"]
    assert inputs == {"x": [1, 256], "members.1.x": [1, 8]}
