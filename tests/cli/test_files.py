"""Terminals, pipes, full disks and large files."""

import contextlib
import json
import os
import pty
import resource
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from program import BINARY, GIB, KIB, MIB, error_of, result_of, run, serialized, write_layer


def on_a_terminal(*arguments: str) -> bytes:
    screen, terminal = pty.openpty()
    shown = b""
    with subprocess.Popen([BINARY, *arguments], stdout=terminal) as process:
        os.close(terminal)
        with contextlib.suppress(OSError):  # how a terminal says that its writer is gone
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert process.returncode == 0
    return shown


def test_colour_is_only_for_a_terminal(monkeypatch: pytest.MonkeyPatch) -> None:
    model = write_layer()
    assert b"\x1b[32m" in on_a_terminal(model)
    assert b"\x1b" not in on_a_terminal(model, "--format", "json")
    plain = run(model).stdout
    assert "\x1b" not in plain
    monkeypatch.setenv("NO_COLOR", "1")
    assert on_a_terminal(model).decode().splitlines() == plain.splitlines()


def test_a_closed_pipe_is_no_error() -> None:
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        assert run("devices", stdout=pipe).stderr == ""


def test_a_full_disk_is_an_error() -> None:
    with open("/dev/full", "w") as full:
        assert "cannot write the output: No space left" in run("devices", stdout=full, status=2).stderr


def test_a_failed_write_leaves_the_old_file() -> None:
    Path("out.txt").write_text("old")

    def allow_small_files() -> None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    assert (
        "cannot write out.txt" in run("devices", "--output", "out.txt", status=2, preexec_fn=allow_small_files).stderr
    )
    assert {file.name: file.read_text() for file in Path().iterdir()} == {"out.txt": "old"}


def test_the_ending_of_an_output_file_sets_its_format() -> None:
    assert run(write_layer(), "--output", "out.json").stdout == ""
    assert json.loads(Path("out.json").read_text())["schema"] == 1


def test_a_missing_output_folder_is_an_error() -> None:
    assert "cannot write absent/out.txt" in error_of("devices", "--output", "absent/out.txt")


@pytest.mark.parametrize("output", ["model.bin", "./model.bin", "link.txt", "other.ONNX"])
def test_output_never_overwrites_a_model(output: str) -> None:
    models = [Path(write_layer("model.bin")), Path(write_layer("other.ONNX"))]
    Path("link.txt").symlink_to("model.bin")
    before = [model.read_bytes() for model in models]
    assert "would overwrite a model" in error_of("model.bin", "--output", output)
    assert [model.read_bytes() for model in models] == before


def field_start(number: int, length: int) -> bytes:
    """The tag and the length of a Protobuf field that holds bytes or a message."""
    encoded = [number << 3 | 2]
    while length > 127:
        encoded.append(length & 127 | 128)
        length >>= 7
    return bytes([*encoded, length])


def write_sparse_model(tables: int, size: int) -> str:
    """Inline weights of `size` bytes each, as holes in the file. The nodes come after them."""
    with open("large.onnx", "wb") as file:
        for index in range(tables):
            tensor = onnx.TensorProto(name=f"w{index}", data_type=onnx.TensorProto.FLOAT, dims=[size // KIB, 256])
            start = tensor.SerializeToString() + field_start(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, size)
            for field in (onnx.GraphProto.INITIALIZER_FIELD_NUMBER, onnx.ModelProto.GRAPH_FIELD_NUMBER):
                start = field_start(field, len(start) + size) + start
            file.write(start)
            file.seek(size, os.SEEK_CUR)
        # Protobuf merges the parts of a message that comes more than once.
        nodes = " ".join(f"y{index} = Gather(w{index}, ids)" for index in range(tables))
        file.write(serialized(f"g (int64[1,4] ids) => (y0) {{ {nodes} }}"))
    return "large.onnx"


@pytest.mark.parametrize(("tables", "size"), [(3, GIB), (1, 5 * GIB)])
def test_a_file_may_be_over_2_gib(tables: int, size: int) -> None:
    result = result_of(write_sparse_model(tables, size), "--mode", "inference", "--device", "t4")
    assert result["at_peak"]["weights"] == tables * size


@pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="AddressSanitizer's own memory would be measured")
def test_1_gib_of_inline_weights_takes_under_100_mib() -> None:
    # A child's peak starts at its parent's size, so a small process launches it.
    launcher = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", launcher, BINARY, write_sparse_model(64, 16 * MIB), "--format", "json"]
    report, peak_kib = subprocess.check_output(command, text=True).splitlines()
    assert json.loads(report)["results"][0]["at_peak"]["weights"] == GIB
    assert int(peak_kib) * KIB < 100 * MIB
