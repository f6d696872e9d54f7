from pathlib import Path
from typing import Any

import onnx.parser
import pytest
from program import KIB, error_of, result_of, run, run_json, write_layer

LAYERS, WIDTH, VOCABULARY = 8, 1024, 16_000
WEIGHTS = 4 * (2 * VOCABULARY * WIDTH + 4 * LAYERS * WIDTH * WIDTH)
# The peak of inference is at the head, which reads a token's hidden state and writes its logits.
BYTES_OF_TOKEN = 4 * (WIDTH + VOCABULARY)


@pytest.fixture
def decoder() -> str:
    """A float32 decoder whose layers are attention alone. It returns no cache."""
    weights = ", ".join(f"float[{WIDTH},{WIDTH}] {name}{i} = {{}}" for i in range(LAYERS) for name in "qkvo")
    layers = "".join(
        f"""
        ["/layers.{i}/q_proj/MatMul"] query{i} = MatMul(h{i}, q{i})
        ["/layers.{i}/k_proj/MatMul"] key{i} = MatMul(h{i}, k{i})
        ["/layers.{i}/v_proj/MatMul"] value{i} = MatMul(h{i}, v{i})
        ["/layers.{i}/Attention"] mixed{i} = Attention<q_num_heads = 8, kv_num_heads = 8>(query{i}, key{i}, value{i})
        ["/layers.{i}/o_proj/MatMul"] update{i} = MatMul(mixed{i}, o{i})
        ["/layers.{i}/Add"] h{i + 1} = Add(h{i}, update{i})"""
        for i in range(LAYERS)
    )
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 23], producer_name: "pytorch">
        g (int64[batch,length] input_ids) => (logits)
            <float[{VOCABULARY},{WIDTH}] table = {{}}, float[{WIDTH},{VOCABULARY}] head = {{}}, {weights}> {{
          ["/embed/Gather"] h0 = Gather(table, input_ids) {layers}
          ["/head/MatMul"] logits = MatMul(h{LAYERS}, head)
        }}""")
    Path("decoder.onnx").write_bytes(model.SerializeToString())
    return "decoder.onnx"


def on_card(size: str) -> list[str]:
    return ["--device", size, "--context", "16MiB"]


def changes_of(*arguments: object) -> dict[str, Any]:
    return {change["description"]: change for change in run_json("fit", *arguments)["changes"]}


@pytest.mark.parametrize("command", [[], ["compare"]])
def test_a_list_of_lengths_is_a_sweep(decoder: str, command: list[str]) -> None:
    results = run_json(
        *command, decoder, "--mode", "inference", "--device", "t4", "--tokens", "512,8k", "--batch", "1,2"
    )
    peaks = {(each["batch"], each["tokens"]): each["peak_bytes"] for each in results["results"]}
    assert peaks == {(batch, n): WEIGHTS + batch * n * BYTES_OF_TOKEN for batch in (1, 2) for n in (512, 8192)}


def test_a_length_outranks_its_dimension(decoder: str) -> None:
    assert (
        result_of(decoder, "--mode", "inference", "--device", "t4", "--dim", "length=5", "--tokens", 64)["tokens"] == 64
    )


def test_a_length_needs_token_ids() -> None:
    assert "--tokens needs an input of token ids" in error_of(write_layer(), "--tokens", 64)


def test_a_context_in_bytes_is_taken_for_a_slip(decoder: str) -> None:
    assert "--tokens 4096" in error_of(decoder, "--context", 4096)
    run(decoder, "--tokens", 64, "--context", "4096MiB")


def test_the_most_tokens_are_at_the_edge(decoder: str) -> None:
    command = [decoder, "--mode", "train", "--device", "t4"]
    most = run_json("fit", *command, "--tokens", 512)["max_tokens"]
    assert result_of(*command, "--tokens", most)["devices"][0]["verdict"] == "fits"
    assert result_of(*command, "--tokens", most + 64)["devices"][0]["verdict"] != "fits"


def test_a_budget_holds_at_its_length(decoder: str) -> None:
    limit = WEIGHTS + 2048 * BYTES_OF_TOKEN
    Path("onnx-mem.toml").write_text(f'[[model]]\npath = "{decoder}"\ntokens = "2k"\nlimit = "{limit}B"\n')
    run("check")
    assert "over the limit" in run("check", "--tokens", 2049, status=1).stdout


def test_the_overview_has_rows_for_serving_and_for_adapters(decoder: str) -> None:
    rows = {
        each["scenario"]["label"]: each for each in run_json(decoder, "--tokens", "2k", "--device", "t4")["results"]
    }
    # A key and a value in each layer.
    assert rows["prefill fp32"]["cache_bytes_per_token"] == LAYERS * 2 * WIDTH * 4 == 64 * KIB
    assert rows["training fp32"]["trainable_parameters"] == WEIGHTS // 4
    lora, qlora = rows["training fp32 + LoRA + remat"], rows["training fp32 + QLoRA + remat"]
    assert lora["trainable_parameters"] == qlora["trainable_parameters"] == 4 * LAYERS * 16 * 2 * WIDTH
    # A weight goes from 4 bytes to half of one, and a 64th of a float32.
    assert lora["at_peak"]["weights"] - qlora["at_peak"]["weights"] == 4 * LAYERS * WIDTH * WIDTH * (4 - 1 / 2 - 4 / 64)


@pytest.mark.parametrize("attention", ["math", "written"])
def test_the_cache_is_the_same_without_a_fused_kernel(decoder: str, attention: str) -> None:
    result = result_of(decoder, "--tokens", "2k", "--device", "t4", "--serve", "prefill", "--attention", attention)
    assert result["cache_bytes_per_token"] == 64 * KIB


def test_each_saving_keeps_the_earlier_ones_and_gives_what_it_promises(decoder: str) -> None:
    command = [decoder, "--tokens", "2k", "--mode", "train", *on_card("800MiB")]
    change = changes_of(*command)["QLoRA"]
    assert " ".join(change["flags"]).startswith("--precision amp --remat blocks --lora 16 --base nf4")
    settings = ["gradient_checkpointing=True", "LoraConfig(r=16", "load_in_4bit=True", "per_device_train_batch_size=1"]
    assert all(setting in "".join(change["code"]) for setting in settings)
    result = result_of(*command, *change["flags"])
    assert (result["peak_bytes"], result["devices"][0]["verdict"]) == (change["peak_bytes"], "fits")


def test_no_saving_is_added_once_the_job_fits(decoder: str) -> None:
    command = [decoder, "--tokens", "2k", *on_card("1100MiB")]
    changes = changes_of(*command)
    assert changes["LoRA"]["verdict"] == "fits"
    assert "QLoRA" not in changes
    assert "get_peft_model(model, LoraConfig(r=16" in run("fit", *command).stdout


def test_a_recipe_has_the_dropout_that_was_given(decoder: str) -> None:
    changes = changes_of(decoder, "--tokens", "2k", "--lora", "16", "--lora-dropout", "0.1", *on_card("1100MiB"))
    assert changes and all("lora_dropout=0.1," in "".join(change["code"]) for change in changes.values())


def test_a_shorter_context_is_offered_unless_it_is_held(decoder: str) -> None:
    command = [decoder, "--tokens", "16k", *on_card("2GiB")]
    change = changes_of(*command)["a shorter context"]
    assert "--remat blocks --tokens" in " ".join(change["flags"])
    assert f"max_length = {change['flags'][change['flags'].index('--tokens') + 1]}" in change["code"][-1]
    assert "a shorter context" not in changes_of(*command, "--hold", "tokens")


def test_sharding_trains_every_weight_where_adapters_are_held(decoder: str) -> None:
    changes = changes_of(decoder, "--tokens", "2k", *on_card("1100MiB"), "--hold", "lora").values()
    assert all("--lora" not in change["flags"] for change in changes)
    (sharded,) = (change for change in changes if "--shard" in change["flags"])
    assert sharded["verdict"] == "fits"
    assert any("--use_fsdp" in line for line in sharded["code"])


def test_savings_are_found_on_a_card_that_lacks_the_models_type(decoder: str) -> None:
    # Most language models are published in bfloat16, which a T4 has not. At this batch only a change makes them fit.
    changes = changes_of(decoder, "--tokens", "2k", "--batch", 32, "--precision", "bf16", "--device", "t4")
    assert any(change["verdict"] == "fits" and "--device" not in change["flags"] for change in changes.values())
