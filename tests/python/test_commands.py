import os
import pickle
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import onnx_mem


def test_a_proto_is_analyzed_at_the_size_given(skip_model: onnx.ModelProto) -> None:
    (result,) = onnx_mem.analyze(skip_model, dim={"rows": 4}, mode="inference", no_reuse=True, device="t4")
    assert result.model == "skip.onnx"
    assert result.inputs == {"x": [4, 256]}
    assert result.peak_bytes == 4 * 3 * 1024
    assert result.devices["t4"].verdict == "fits"


def test_the_breakdowns_add_up_to_the_peak(samples: Path) -> None:
    (result,) = onnx_mem.analyze(samples / "resnet50.onnx", mode="train", batch=8, device="t4")
    for parts in (result.at_peak, result.by_module, result.by_operator):
        assert sum(parts.values()) == result.peak_bytes


@pytest.mark.parametrize(("ram", "warns"), [("1GiB", True), ("512GiB", False)])
def test_the_answer_says_when_the_hosts_ram_is_short(samples: Path, ram: str, warns: bool) -> None:
    job = {"mode": "train", "batch": 64, "device": "t4", "workers": 16}
    (result,) = onnx_mem.analyze(samples / "resnet50.onnx", host_ram=ram, **job)
    assert result.answer.startswith("Fits on t4")
    assert ("The host's RAM may not be enough" in result.answer) == warns


def test_an_overview_has_both_modes(samples: Path) -> None:
    assert {result.mode for result in onnx_mem.analyze(samples / "unet.onnx", device="t4")} == {"inference", "train"}


@pytest.mark.parametrize("name", ["check", "-m.onnx"])
def test_a_file_name_is_never_a_command_or_an_option(
    name: str, skip_model: onnx.ModelProto, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    (tmp_path / name).write_bytes(skip_model.SerializeToString())
    monkeypatch.setenv("ONNX_MEM_BINARY", os.path.abspath(os.environ["ONNX_MEM_BINARY"]))
    monkeypatch.chdir(tmp_path)
    assert onnx_mem.analyze(name, input=(2, 256), mode="inference")[0].inputs == {"x": [2, 256]}


def test_an_error_has_the_programs_cause_and_remedy(samples: Path) -> None:
    with pytest.raises(onnx_mem.AnalysisError) as raised:
        onnx_mem.analyze(samples / "unet.onnx", device="t44")
    assert "t44" in raised.value.message
    assert not raised.value.message.startswith("error")
    assert "t4" in raised.value.help
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


def test_an_unknown_option_is_refused(samples: Path) -> None:
    with pytest.raises(onnx_mem.AnalysisError, match="--colour"):
        onnx_mem.analyze(samples / "unet.onnx", colour="red")


def test_compare_keeps_the_rows_of_the_models_that_work(samples: Path, tmp_path: Path) -> None:
    report = onnx_mem.compare(samples / "unet.onnx", tmp_path / "lost.onnx", mode="inference", device="t4")
    assert [Path(result.model).name for result in report] == ["unet.onnx"]
    assert [error.model for error in report.errors] == [str(tmp_path / "lost.onnx")]
    with pytest.raises(onnx_mem.AnalysisError):
        onnx_mem.compare(tmp_path / "lost.onnx")


def test_compare_tells_protos_of_one_name_apart(skip_model: onnx.ModelProto) -> None:
    report = onnx_mem.compare(skip_model, skip_model, input=(1, 256), mode="inference", device="t4")
    assert [result.model for result in report] == ["skip.onnx", "skip-2.onnx"]


def test_lists_make_a_sweep(samples: Path) -> None:
    report = onnx_mem.compare(samples / "unet.onnx", batch=[1, 2], resolution=[64, (64, 96)], mode="train", device="t4")
    shapes = sorted(result.inputs["input"] for result in report)
    assert shapes == [[1, 3, 64, 64], [1, 3, 64, 96], [2, 3, 64, 64], [2, 3, 64, 96]]


def test_fit_names_changes_that_fit(samples: Path) -> None:
    advice = onnx_mem.fit(samples / "resnet50.onnx", device="t4", mode="train", batch=256)
    assert not advice.fits
    assert advice.max_batch and advice.max_batch < 256
    assert any(change.verdict == "fits" and change.peak_bytes < advice.result.peak_bytes for change in advice.changes)
    assert advice.changes[0].flags[0] in advice._repr_html_()


def test_nothing_fitting_is_an_answer_and_not_an_error(samples: Path) -> None:
    advice = onnx_mem.fit(samples / "resnet50.onnx", device="1MiB", mode="train", hold="device")
    assert not advice.fits
    assert all(change.verdict != "fits" for change in advice.changes)


def test_a_notebook_shows_names_as_text(markup_model: onnx.ModelProto, markup: str) -> None:
    options = {"input": (1, 256), "mode": "inference", "no_reuse": True, "device": "t4"}
    drawn = onnx_mem.analyze(markup_model, **options)._repr_html_()
    assert "&lt;/script&gt;&lt;b&gt;" in drawn
    assert markup not in drawn
    assert "</script>" not in onnx_mem.html_report(markup_model, **options)._repr_html_()


def test_a_notebook_shows_a_row_for_each_result(samples: Path) -> None:
    report = onnx_mem.analyze(samples / "unet.onnx")
    assert report._repr_html_().count("<tr>") == len(report) + 1


def test_a_missing_or_crashing_program_is_an_error(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    program = tmp_path / "onnx-mem"
    monkeypatch.setenv("ONNX_MEM_BINARY", str(program))
    with pytest.raises(onnx_mem.OnnxMemError, match="cannot run"):
        onnx_mem.analyze("model.onnx")
    program.write_text("#!/bin/sh\necho half a result\necho out of luck >&2\nexit 70\n")
    program.chmod(0o755)
    with pytest.raises(onnx_mem.OnnxMemError, match="status 70.*out of luck"):
        onnx_mem.analyze("model.onnx")


def test_importing_needs_neither_torch_nor_onnx() -> None:
    code = "import sys, onnx_mem; print([name for name in ('torch', 'onnx', 'numpy') if name in sys.modules])"
    folder = Path(onnx_mem.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=folder, text=True) == "[]\n"


def test_a_notebook_shows_the_other_answer_in_one_result_and_in_several(samples: Path) -> None:
    report = onnx_mem.analyze(samples / "vit_base.onnx", batch=100, device="t4")
    (training,) = (result for result in report if result.label == "training fp32")
    for drawn in (report._repr_html_(), training._repr_html_()):
        assert "with --attention math, training fp32 would peak at" in drawn


def test_every_public_name_is_the_one_that_its_module_defines() -> None:
    assert [getattr(onnx_mem, name).__name__ for name in dir(onnx_mem)] == sorted(onnx_mem.__all__)
    assert onnx_mem.run.__module__ == "onnx_mem._client.commands"
