"""What a newcomer sees first: the opening sentence, one screen, the help and completion."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from program import BINARY, error_of, result_of, run, run_json, sample, write_layer

ROWS, COLUMNS = 40, 100


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--mode train",
        "--mode inference",
        "--batch 4096",
        "--mode inference --batch 64 --device t4,cpu:600MiB",
        "--mode train --batch 16 --device t4,tpu-v5e",
        "--batch 512 --mode train --device t4",
        "fit --batch 512 --device t4",
    ],
)
@pytest.mark.parametrize("model", ["efficientnet_b5", "vit_base"])
def test_a_report_opens_with_the_answer_and_fits_one_screen(model: str, flags: str) -> None:
    Path("net.onnx").symlink_to(sample(model))
    lines = run(*flags.split(), "net.onnx").stdout.splitlines()
    assert lines[0].startswith(("Fits on t4: ", "Tight on t4: ", "Does not fit on t4: "))
    assert len(lines) <= ROWS
    assert max(map(len, lines)) <= COLUMNS


def test_the_next_step_makes_it_fit() -> None:
    job = (sample("resnet50"), "--batch", 256, "--mode", "train", "--device", "t4")
    opening = run(*job).stdout.split("\n\n")[0]
    assert opening.startswith("Does not fit on t4")
    assert result_of(*job, *opening.rpartition(": ")[2].split())["devices"][0]["verdict"] == "fits"


def test_the_answer_mentions_a_full_host() -> None:
    job = (sample("resnet50"), "--mode", "train", "--device", "t4", "--shuffle-buffer", 20_000, "--host-ram")
    openings = (" ".join(run(*job, ram).stdout.split("\n\n")[0].split()) for ram in ("8GiB", "64GiB"))
    assert ["The host's RAM" in opening for opening in openings] == [True, False]


def test_accumulation_keeps_the_effective_batch() -> None:
    changes = run_json("fit", sample("resnet50"), "--batch", 400, "--device", "t4", "--hold", "precision")["changes"]
    assert ["--batch", "100", "--accumulate", "4"] in [change["flags"] for change in changes]


def test_the_short_help_explains_a_dozen_options_and_the_long_one_all() -> None:
    short, long = (run(flag).stdout for flag in ("--help", "--help-all"))
    assert sum(line.startswith("  --") for line in short.partition("--help shows")[0].splitlines()) == 12
    assert "The driver's own share" in long and "The driver's own share" not in short


COMPLETE = {
    "bash": 'eval "$(onnx-mem completion bash)"; COMP_WORDS=($0); COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _onnx_mem;'
    ' printf "%s\\n" "${COMPREPLY[@]}"',
    # The functions of zsh's completion system work only inside its line editor.
    "zsh": "compdef() {}; _files() {}; compadd() { print -l -- ${(M)@:#${words[CURRENT]}*} };"
    ' eval "$(onnx-mem completion zsh)"; words=(${=0}); CURRENT=$#words; _onnx_mem',
    "fish": "onnx-mem completion fish | source; complete -C $argv[1] | cut -f 1",
}


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("compa", ["compare"]),
        ("fit x --hol", ["--hold"]),
        ("x --hol", []),
        ("x --precision b", ["bf16"]),
        ("x --device h20", ["h20", "h200"]),
    ],
)
@pytest.mark.parametrize("shell", COMPLETE)
def test_completion(shell: str, typed: str, offered: list[str]) -> None:
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    environment = {**os.environ, "PATH": f"{BINARY.parent}{os.pathsep}{os.environ['PATH']}", "HOME": os.getcwd()}
    command = [shell, "-c", COMPLETE[shell], f"onnx-mem {typed}"]
    words = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout.split()
    # fish also offers words that only hold the typed letters.
    assert sorted(word for word in words if word.startswith(typed.split()[-1]))[:2] == offered


@pytest.mark.parametrize(
    ("name", "next_step"),
    [
        ("model.safetensors", "config.json"),
        ("model.keras", "from_keras"),
        ("yolov8n.pt", "onnx-mem run"),
        ("train.py", "onnx-mem run train.py"),
    ],
)
def test_a_file_of_another_kind_gets_the_next_step(name: str, next_step: str) -> None:
    Path(name).write_bytes(b"import torch")
    assert next_step in error_of(name)


@pytest.mark.parametrize(
    ("typed", "meant"), [("modles/net.onnx", "models"), ("modles/net.pt", "models"), ("models/net", "net.onnx")]
)
def test_a_mistyped_path_is_not_looked_up(typed: str, meant: str) -> None:
    write_layer("models/net.onnx")
    message = error_of(typed)
    assert "did you mean" in message and f"{meant}`?" in message and "looking up" not in message


def test_two_hyphens_end_the_options() -> None:
    assert run("--device", "t4", "--", write_layer("-net.onnx")).stdout.startswith("Fits")


@pytest.mark.parametrize("typed", ["--batch-size", "--batch_size=4", "--bacth"])
def test_a_near_option_is_suggested(typed: str) -> None:
    assert "did you mean `--batch`?" in error_of(write_layer(), typed)
