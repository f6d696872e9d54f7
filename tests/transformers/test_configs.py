"""The model is the one that its config describes, loaded as people load it."""

import json

import pytest
from configs import asked, saved, says, trained

import onnx_mem

# The linear layers of one block of TEXT's Llama, as outputs and inputs; and all its other weights, in bfloat16.
LINEAR = [(64, 64), (32, 64), (32, 64), (64, 64), (96, 64), (96, 64), (64, 96)]
OTHER_BYTES = 2 * (2 * 512 * 64 + 5 * 64)


def weights(model, device="h100", **options):
    return asked(model, mode="inference", device=device, tokens=8, **options)[0].at_peak["weights"]


def test_the_head_is_the_one_that_the_config_names(tmp_path):
    folder = saved(tmp_path, "bert", architectures=["BertForSequenceClassification"])
    assert trained(folder, batch=3).inputs["labels"] == [3]
    assert trained(folder, batch=3, task="masked-lm").inputs["labels"] == [3, 512]
    with pytest.raises(onnx_mem.ExportError, match="no head for ctc"):
        trained(folder, task="ctc")


def test_a_length_beyond_the_positions_is_refused(tmp_path):
    with pytest.raises(onnx_mem.AnalysisError, match="512"):
        trained(saved(tmp_path, "bert"), tokens=513)


def test_labels_have_their_own_length(tmp_path):
    folder = saved(tmp_path, "t5", d_ff=96, d_kv=16, num_layers=1)
    assert trained(folder, tokens=300, input={"labels": (1, 40)}).inputs == {"input_ids": [1, 300], "labels": [1, 40]}


@pytest.mark.parametrize(
    ("stated", "packed"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, lambda o, i: o * i // 2 + o * i // 64 * 4),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, lambda o, i: o * i + 4 * o),
        ({"quant_method": "awq", "bits": 4, "group_size": 32}, lambda o, i: o * i // 2 + o * i // 32 * 2.5),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32}, lambda o, i: o * i // 2 + o * i // 32 * 2.5 + 4 * i),
        ({"quant_method": "fp8", "weight_block_size": [32, 32]}, lambda o, i: o * i + o * i // 1024 * 4),
    ],
    ids=["nf4", "int8", "awq", "gptq", "fp8"],
)
def test_weights_are_packed_as_the_config_says(tmp_path, stated, packed):
    expected = OTHER_BYTES + 2 * sum(packed(*sizes) for sizes in LINEAR)
    assert weights(saved(tmp_path, "llama", quantization_config=stated)) == pytest.approx(expected, abs=300)


def test_fp8_is_unpacked_on_a_card_without_it(tmp_path):
    expected = OTHER_BYTES + 2 * sum(2 * outputs * inputs for outputs, inputs in LINEAR)
    folder = saved(tmp_path, "llama", quantization_config={"quant_method": "fp8"})
    assert weights(folder, "a100-40") == pytest.approx(expected, abs=300)


def test_mxfp4_packs_only_the_experts(tmp_path):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    plain = weights(saved(tmp_path, "gpt_oss", **experts))
    packed = weights(saved(tmp_path, "gpt_oss", **experts, quantization_config={"quant_method": "mxfp4"}))
    count = 2 * 4 * 3 * 64 * 96
    assert plain - packed == pytest.approx(count * (2 - 1 / 2 - 1 / 32), rel=0.005)


def test_a_quantized_model_trains_adapters(tmp_path):
    result = trained(saved(tmp_path, "llama", quantization_config={"quant_method": "gptq", "bits": 4}))
    assert result.trainable_parameters == 2 * 16 * sum(map(sum, LINEAR))


def test_an_adapters_folder_brings_its_base_and_its_rank(tmp_path):
    adapter = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4, "target_modules": ["q_proj"]}
    (tmp_path / "adapter_config.json").write_text(
        json.dumps(adapter | {"base_model_name_or_path": str(saved(tmp_path, "llama"))})
    )
    assert trained(tmp_path).trainable_parameters == 2 * 4 * (64 + 64)


@pytest.mark.parametrize(("dtype", "device"), [("float16", "h100"), ("bfloat16", "t4")])
def test_a_float16_model_trains_with_float32_weights(tmp_path, dtype, device):
    result = trained(saved(tmp_path, "llama", dtype=dtype), device=device)
    assert result.precision == "amp" and result.devices[device].supported
    assert result.at_peak["optimizer"] >= 8 * result.parameters


@pytest.mark.parametrize("other", [{"kbit": "prepared"}, {"batches": "padded"}, {"lora_dropout": 0.05}])
def test_the_range_covers_what_people_commonly_add(tmp_path, other):
    folder, job = saved(tmp_path, "llama", vocab_size=32000), {"batch": 16, "lora": 8, "base": "nf4"}
    usual, changed = (trained(folder, **job, **more).devices["h100"] for more in ({}, other))
    assert usual.peak_bytes != changed.peak_bytes and changed.required_bytes <= usual.required_high_bytes


@pytest.mark.parametrize(
    ("family", "settings", "heads"),
    [("llama", {}, 2), ("t5", {"d_ff": 96, "d_kv": 16, "num_layers": 2, "num_decoder_layers": 2}, 4)],
)
def test_the_cache_of_a_token_has_no_repeated_heads_and_no_encoder(tmp_path, family, settings, heads):
    (result,) = asked(saved(tmp_path, family, **settings), serve="prefill", tokens=64, device="t4")
    assert result.json["cache_bytes_per_token"] == 2 * 2 * heads * 16 * 2


def test_an_image_model_takes_a_resolution(tmp_path):
    result = trained(saved(tmp_path, "vit", architectures=["ViTForImageClassification"]), resolution=320, batch=2)
    assert result.inputs == {"pixel_values": [2, 3, 320, 320], "labels": [2]}


def test_a_name_of_timm_needs_no_hub(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    result = trained("resnet18", resolution=96)
    assert (result.parameters, result.inputs) == (11_689_512, {"x": [1, 3, 96, 96]})
    assert says(result, "timm's resnet18")
    with pytest.raises(onnx_mem.ExportError, match="did you mean `resnet50`"):
        trained("resnte50")


def test_an_old_id_of_the_hub_is_announced(capsys):
    assert trained("distilgpt2").parameters == 81_912_576
    assert "looking up distilbert/distilgpt2" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_file_stands_for_its_folder(tmp_path, name):
    folder = saved(tmp_path, "llama")
    (folder / "model.safetensors").touch()
    assert trained(folder / name).parameters == OTHER_BYTES // 2 + 2 * sum(o * i for o, i in LINEAR)
