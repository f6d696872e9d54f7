from pathlib import Path

import pytest
from program import error_of, run, sample, write_layer, write_model


@pytest.mark.parametrize(
    ("content", "cause", "remedy"),
    [
        (b"", "the file is empty", "download or export it again"),
        (sample("unet").read_bytes()[:5000], "truncated", "download or export it again"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer", "run `git lfs pull`"),
        (b"\x80\x02}q\x00.", "PyTorch checkpoint", "torch.onnx.export"),
    ],
    ids=["empty", "truncated", "pointer", "pickle"],
)
def test_a_bad_file_is_named_with_its_cause_and_remedy(content: bytes, cause: str, remedy: str) -> None:
    Path("bad.onnx").write_bytes(content)
    first, second = error_of("bad.onnx").splitlines()
    assert first.startswith("error: bad.onnx: ") and cause in first
    assert second.startswith("  help: ") and remedy in second


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("", "no model is given"),
        ("absent.onnx", "absent.onnx: cannot read the file"),
        (".", "cannot read the file"),
        ("compair net.onnx", "did you mean `compare`"),
        ("net.onnx --bach 2", "did you mean `--batch`"),
        ("net.onnx --batch", "--batch"),
        ("net.onnx --batch 0", "--batch: `0` is not a whole number"),
        ("net.onnx --batch 1125899906842624", "over the limit"),
        ("net.onnx --input 1x3x8x8", "input `x` is [1, 256], but 1x3x8x8 has 4 dimensions"),
        ("net.onnx --input z:1x256", "its inputs are x"),
        ("net.onnx --input 1x255", "cannot multiply 1x255 by 256x256"),
        ("net.onnx --device h10", "did you mean `"),
        ("net.onnx --device rtx4091", "rtx4090"),
        ("net.onnx --format github", "this command has no github format"),
        ("tensors net.onnx --batch 1,2", "takes one batch"),
        ("fit net.onnx", "fit needs one device"),
    ],
)
def test_a_bad_command_says_what_is_wrong(command: str, said: str) -> None:
    write_layer()
    assert said in error_of(*command.split())


def test_the_flags_that_an_error_prints_are_the_ones_that_work() -> None:
    model = write_model("net.onnx", "g (float[rows,columns] x) => (y) { y = Neg(x) }")
    flags = error_of(model).split("help: add ")[1].replace("=N", "=6").split()
    assert "input 6x6" in run(model, *flags).stdout


def test_a_verdict_of_no_is_still_a_success() -> None:
    process = run(write_layer(), "--mode", "inference", "--device", "1MiB")
    assert process.stdout.startswith("Does not fit")
    assert process.stderr == ""


@pytest.mark.parametrize("command", ["", "tensors", "compare", "fit", "check", "init", "devices"])
def test_every_help_has_examples(command: str) -> None:
    assert f"Examples:\n  onnx-mem {command}" in run(*command.split(), "--help").stdout


def test_the_version_has_three_numbers() -> None:
    name, version = run("--version").stdout.split()
    assert name == "onnx-mem"
    assert [part.isdigit() for part in version.split(".")] == [True] * 3


def test_a_loop_that_never_ends_is_refused() -> None:
    model = write_model(
        "m.onnx",
        """g (float[2] x) => (y) {
          y = Loop("", "", x) <body = b (int64 i, bool go, v) => (go, next) { next = Concat<axis=0>(v, x) }>
        }""",
    )
    assert "has not ended after the limit of 20000 trips" in error_of(model)


def test_a_kernel_shape_that_contradicts_the_weight_is_refused() -> None:
    model = write_model(
        "m.onnx",
        """g (float[1,3,8,8] x) => (y) <float[4,3,3,3] w = {}> {
          y = Conv<kernel_shape = [9223372036854775807, 3], strides = [2, 2]>(x, w)
        }""",
    )
    assert "`kernel_shape` is not that of its weight" in error_of(model, "--resolution", 9)


def test_a_shape_operand_of_a_trillion_elements_is_refused() -> None:
    model = write_model("m.onnx", "g (int64[1099511627776] x) => (y) { y = ConstantOfShape(x) }")
    assert "depends on the values of `x`" in error_of(model)
