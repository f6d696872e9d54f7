import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import onnx
import pytest
from configs import TEXT, asked, saved, says, trained

import onnx_mem

VISION = {
    "model_type": "clip_vision_model",
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 56,
    "patch_size": 14,
}
REMOTE_CODE = """
import pathlib
import transformers

pathlib.Path({marker!r}).touch()

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def run_module(*arguments: object) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "onnx_mem._transformers", *map(str, arguments)]
    environment = {**os.environ, "PYTHONPATH": str(Path(onnx_mem.__file__).parents[1])}
    return subprocess.run(command, capture_output=True, text=True, env=environment, check=False)


def test_a_causal_model_has_a_typical_size_and_its_own_loss(tmp_path: Path) -> None:
    result = trained(saved(tmp_path, "llama"))
    assert result.model == str(tmp_path / "llama")
    assert result.inputs["input_ids"] == [1, 2048]
    assert says(result, "the loss is the one in the file")


def test_batch_and_tokens_resize_and_sweep(tmp_path: Path) -> None:
    folder = saved(tmp_path, "llama")
    assert trained(folder, batch=3, tokens=100).inputs == {"input_ids": [3, 100], "labels": [3, 100]}
    sweep = onnx_mem.from_transformers(folder, mode="train", tokens=[64, 128])
    assert {tuple(result.inputs["input_ids"]) for result in sweep} == {(1, 64), (1, 128)}


def test_inference_leaves_the_loss_out(tmp_path: Path) -> None:
    result = asked(saved(tmp_path, "llama", vocab_size=32000), mode="inference")[0]
    logits_bytes = 2048 * 32000 * 2
    assert logits_bytes < result.peak_bytes < 1.5 * logits_bytes


def test_weights_have_the_configs_dtype(tmp_path: Path) -> None:
    for dtype, width in (("bfloat16", 2), (None, 4)):
        result = trained(saved(tmp_path, "llama", dtype=dtype))
        assert result.at_peak["weights"] == pytest.approx(width * result.parameters, rel=0.01)


@pytest.mark.parametrize(("family", "positions"), [("bert", 512), ("roberta", 514)])
def test_a_masked_model_gets_its_maximum_length(tmp_path: Path, family: str, positions: int) -> None:
    result = trained(saved(tmp_path, family, max_position_embeddings=positions))
    assert result.inputs["input_ids"] == [1, 512]


def test_a_window_has_a_mask_only_where_it_is_reached(tmp_path: Path) -> None:
    plain, windowed = saved(tmp_path, "llama"), saved(tmp_path, "mistral", sliding_window=256)
    assert trained(windowed, tokens=255).peak_bytes == trained(plain, tokens=255).peak_bytes
    beyond = trained(windowed, tokens=4096)
    assert beyond.peak_bytes > trained(plain, tokens=4096).peak_bytes + 2 * 4096**2
    assert says(beyond, "256-token attention window")
    assert trained(windowed, tokens="4k").peak_bytes == beyond.peak_bytes


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_experts_carry_tokens_times_top_k(tmp_path: Path, dtype: str) -> None:
    one, two, three = (
        trained(saved(tmp_path, "mixtral", dtype=dtype, num_local_experts=4, num_experts_per_tok=k)) for k in (1, 2, 3)
    )
    assert says(two, "exact total")
    assert two.peak_bytes - one.peak_bytes > 2 * 2048 * 96 * 2
    assert three.peak_bytes - two.peak_bytes == pytest.approx(two.peak_bytes - one.peak_bytes, rel=0.05)


def test_a_vision_language_model_sees_an_image(tmp_path: Path) -> None:
    text = {"model_type": "llama", **TEXT}
    folder = saved(tmp_path, "llava", text_config=text, vision_config=VISION, image_token_index=500)
    result = trained(folder)
    assert result.inputs["pixel_values"] == [1, 3, 56, 56]
    assert says(result, "takes 16 of its tokens")


@pytest.mark.parametrize(
    ("name", "parameters", "tokens"),
    [("distilbert/distilgpt2", 81_912_576, 1024), ("google-t5/t5-small", 60_506_624, 512)],
)
def test_a_hub_model_needs_only_its_config(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, name: str, parameters: int, tokens: int
) -> None:
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    result = trained(name)
    assert (result.parameters, result.inputs["input_ids"]) == (parameters, [1, tokens])
    assert [file.name for file in (tmp_path / "hub").glob("*/snapshots/*/*")] == ["config.json"]


def test_the_export_is_cached_by_content(tmp_path: Path, cache: Path, capsys: pytest.CaptureFixture[str]) -> None:
    def progress_lines(**settings: Any) -> int:
        trained(saved(tmp_path, "llama", **settings))
        printed = capsys.readouterr()
        assert not printed.out
        return len(printed.err.splitlines())

    assert [progress_lines(), progress_lines(), progress_lines(vocab_size=600)] == [1, 0, 1]
    assert len(list(cache.rglob("*.onnx"))) == 2
    assert not list(cache.rglob(".*"))


def test_the_module_prints_only_the_path(tmp_path: Path, cache: Path) -> None:
    folder = saved(tmp_path, "llama")
    trained(folder)
    finished = run_module(folder)
    (file,) = cache.rglob("*.onnx")
    assert (finished.returncode, finished.stdout, finished.stderr) == (0, f"{file}\n", "")
    onnx.checker.check_model(file)
    assert onnx_mem.analyze(file, mode="train")[0].inputs["input_ids"] == [1, 2048]


def test_the_module_fails_with_status_2(tmp_path: Path) -> None:
    finished = run_module(tmp_path)
    assert (finished.returncode, finished.stdout) == (2, "")
    assert "config.json" in finished.stderr


def test_remote_code_runs_only_when_asked(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    marker = tmp_path / "ran"
    folder = saved(tmp_path, "own", auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"})
    (folder / "own.py").write_text(REMOTE_CODE.format(marker=str(marker)))
    with pytest.raises(onnx_mem.ExportError, match="trust_remote_code=True"):
        trained(folder)
    assert not marker.exists()
    assert trained(folder, trust_remote_code=True).parameters
    assert marker.exists()


def test_a_kernel_that_the_config_names_is_not_loaded(tmp_path: Path) -> None:
    keys = ("attn_implementation", "_attn_implementation", "_attn_implementation_internal")
    assert trained(saved(tmp_path, "llama", **dict.fromkeys(keys, "no_such_kernel"))).parameters


def test_a_missing_library_gives_the_pip_command(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    with pytest.raises(onnx_mem.ExportError, match="pip install torch onnx transformers"):
        trained(saved(tmp_path, "llama"))


def test_an_unknown_type_is_refused(tmp_path: Path) -> None:
    with pytest.raises(onnx_mem.ExportError, match="does not know the model type"):
        trained(saved(tmp_path, "no_such_family"))


def test_a_path_of_three_parts_is_not_looked_up() -> None:
    with pytest.raises(onnx_mem.AnalysisError, match="no such file or folder"):
        onnx_mem.from_transformers("no/such/model")


def test_a_damaged_export_is_made_again(tmp_path: Path, cache: Path) -> None:
    folder = saved(tmp_path, "llama")
    before = trained(folder)
    (file,) = cache.rglob("*.onnx")
    file.write_bytes(file.read_bytes()[:1000])
    assert onnx_mem.from_transformers(folder, mode="train", device="h100")[0].peak_bytes == before.peak_bytes


def test_a_size_that_the_cached_file_refuses_is_exported_again(tmp_path: Path, cache: Path) -> None:
    folder = saved(tmp_path, "longt5", d_ff=96, d_kv=16, num_layers=1, local_radius=63, decoder_start_token_id=0)
    alone = trained(folder, batch=3, tokens=200)
    assert alone.inputs["input_ids"] == [3, 200]
    assert len(list(cache.rglob("*.onnx"))) == 2
    sweep = onnx_mem.from_transformers(folder, mode="train", device="h100", batch=3, tokens=[40, 200])
    assert [result.inputs["input_ids"] for result in sweep] == [[3, 40], [3, 200]]
    assert sweep[1].peak_bytes == alone.peak_bytes


def test_a_wrong_option_exports_nothing_more(tmp_path: Path, cache: Path) -> None:
    with pytest.raises(onnx_mem.AnalysisError):
        trained(saved(tmp_path, "llama"), optimizer="no-such")
    assert len(list(cache.rglob("*.onnx"))) == 1


def test_a_speech_model_hears_whole_clips(tmp_path: Path) -> None:
    layers = {"encoder_layers": 1, "decoder_layers": 1, "decoder_attention_heads": 4}
    result = trained(saved(tmp_path, "whisper", **layers, pad_token_id=0, decoder_start_token_id=1), batch=3)
    assert result.inputs == {"labels": [3, 448], "input_features": [3, 80, 3000]}


@pytest.mark.parametrize("family", ["llama", "its-own"])
def test_no_code_in_a_models_folder_runs_unasked(family: str, tmp_path: Path) -> None:
    folder = saved(tmp_path, "llama")
    settings = json.loads((folder / "config.json").read_text())
    named = {"AutoConfig": "own.Config", "AutoModel": "own.Model", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(json.dumps(settings | {"model_type": family, "auto_map": named}))
    (folder / "custom_generate").mkdir()
    for name in ("own", "torch", "random", "transformers", "custom_generate/generate"):
        (folder / f"{name}.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    environment = {**os.environ, "PYTHONPATH": str(Path(onnx_mem.__file__).parents[1])}
    command = [sys.executable, "-m", "onnx_mem._transformers", "."]
    process = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert process.returncode == 0 if family == "llama" else "not run unasked" in process.stderr
    assert not (tmp_path / "ran").exists()
