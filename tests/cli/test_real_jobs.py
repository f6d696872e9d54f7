"""The loop, the allocator and the card as people really have them. None may get a wrong "fits"."""

import os
import sys
from pathlib import Path

import pytest
from program import GIB, KIB, MIB, ROOT, error_of, result_of, run, run_json, sample, write_layer, write_model
from transformer import write_transformer

TRAIN = ("--mode", "train")
T4 = (*TRAIN, "--device", "t4")


def fit_of(*arguments):
    return result_of(*arguments)["devices"][0]


def said(result, words):
    return any(words in statement for statement in result["assumptions"])


def write_stack(layers=4, width=1024):
    """Linear layers with a Tanh after each. Each weight is 4 MiB, and a sample keeps 4 KiB in each layer."""
    weights = ", ".join(f"float[{width},{width}] w{i} = {{}}" for i in range(layers))
    nodes = " ".join(f"p{i} = MatMul(h{i}, w{i}) h{i + 1} = Tanh(p{i})" for i in range(layers))
    return write_model(
        "stack.onnx", f"g (float[1,{width}] h0) => (y) <{weights}> {{ {nodes} y = ReduceSum(h{layers}) }}"
    )


@pytest.mark.parametrize("module", ["torch", "random", "runpy", "onnx_mem", "linecache", "sitecustomize"])
def test_no_file_of_a_models_folder_is_imported(module):
    Path("config.json").write_text("{}")
    Path(f"{module}.py").write_text("open('imported', 'w')")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    run(".", status=2, env={**os.environ, "PATH": path, "PYTHONPATH": str(ROOT / "python")})
    assert not Path("imported").exists()


def test_a_late_zero_grad_keeps_the_gradients_through_the_forward_pass():
    job = (write_stack(), *T4, "--batch", 4096, "--optimizer", "sgd", "--no-weight-decay", "--loss", "none")
    # The forward pass peaks in its last layer: 16 MiB of weights, and 16 MiB each for the input, four results and the
    # last product. The old gradients add 16 MiB. The backward pass peaks at the same 112 MiB, with one new gradient.
    usual, late = result_of(*job), result_of(*job, "--zero-grad", "late")
    assert late["peak_bytes"] == 128 * MIB
    assert usual["late_zero_grad_bytes"] == late["late_zero_grad_bytes"] == 128 * MIB - usual["peak_bytes"] > 0
    early = fit_of(*job, "--zero-grad", "early")
    assert usual["devices"][0]["required_high_bytes"] >= early["required_high_bytes"] + usual["late_zero_grad_bytes"]
    assert said(usual, "a late zero_grad()") and said(usual, "validation is not counted")
    assert "moving zero_grad() before the forward pass saves" in run(*job, "--zero-grad", "late").stdout


def test_a_large_decoder_with_a_late_zero_grad_does_not_fit_a_t4():
    # GPT-2 large's sizes. Its weights, state and old gradients are 11.6 GiB before any activation.
    model = write_transformer(layers=36, width=1280, vocabulary=50257)
    job = (model, *T4, "--tokens", 128, "--precision", "amp", "--optimizer", "adamw-fused")
    safe = fit_of(*job)["safe_batch"]
    late = result_of(*job, "--batch", 8, "--zero-grad", "late")
    assert late["peak_bytes"] > late["devices"][0]["capacity_bytes"] - 512 * MIB
    assert safe < 8 and fit_of(*job, "--batch", 8)["verdict"] != "fits"


def test_accumulated_gradients_are_not_carried_twice():
    assert "late_zero_grad_bytes" not in result_of(write_stack(), *T4, "--accumulate", 2)


def test_fit_offers_to_move_zero_grad():
    job = (write_stack(layers=64), *TRAIN, "--batch", 512, "--optimizer", "adamw-fused", "--context", "16MiB")
    high = fit_of(*job, "--device", "t4", "--zero-grad", "early")["required_high_bytes"]
    changes = run_json("fit", *job, "--device", f"{high + MIB}B")["changes"]
    assert (changes[0]["flags"], changes[0]["verdict"]) == (["--zero-grad", "early"], "fits")


def write_convolutions(group):
    weights = f"float[64,{64 // group},3,3] v = {{}}, float[64,{64 // group},3,3] w = {{}}"
    convolve = f"Conv<pads = [1, 1, 1, 1], group = {group}>"
    return write_model(
        "c.onnx", f"g (float[1,64,64,64] x) => (y) <{weights}> {{ h = {convolve}(x, v) y = {convolve}(h, w) }}"
    )


@pytest.mark.parametrize(("group", "room"), [(1, 128 * MIB), (64, 64 * MIB)])
def test_the_high_end_has_room_for_a_workspace_and_the_low_end_has_none(group, room):
    # Each map is 64 MiB. A dense convolution may copy two of them; beside a depthwise one only a map's segment is lost.
    fit = fit_of(write_convolutions(group), *T4, "--batch", 64, "--loss", "none", "--context", "0")
    assert fit["required_low_bytes"] == fit["peak_bytes"] + 2 * 8320 * KIB  # and cuBLAS's two workspaces
    assert fit["required_high_bytes"] - fit["required_bytes"] == pytest.approx(room, abs=6 * MIB)


def test_a_notebook_gathers_the_outputs_of_both_cards_on_the_first():
    job = (
        write_layer(width=4096),
        *TRAIN,
        "--batch",
        1024,
        "--loss",
        "none",
        "--optimizer",
        "sgd",
        "--no-weight-decay",
    )
    # One card: a weight and its gradient of 4 MiB each, an input of 1 MiB, an output and its gradient of 16 MiB each.
    assert fit_of(*job, "--device", "t4")["peak_bytes"] == 41 * MIB
    # The other card's input, output and gradient, and the sum of the weight's gradients.
    assert fit_of(*job, "--device", "kaggle-t4x2")["peak_bytes"] == (41 + 1 + 16 + 16 + 4) * MIB


def test_trainer_in_a_notebook_has_no_autocast():
    job = (write_transformer(), *TRAIN, "--tokens", 512, "--batch", 47, "--optimizer", "adamw-fused")
    mixed = result_of(*job, "--precision", "amp", "--device", "kaggle-t4x2")
    assert said(mixed, "Trainer runs without autocast")
    assert mixed["devices"][0]["required_high_bytes"] > fit_of(*job, "--device", "kaggle-t4x2")["required_bytes"]


def test_trainer_in_a_notebook_gives_a_quantized_model_both_batches():
    job = (write_transformer(), *TRAIN, "--tokens", 512, "--lora", 16, "--base", "nf4")
    pair = fit_of(*job, "--device", "kaggle-t4x2")["safe_batch"]
    assert pair > 0 and fit_of(*job, "--device", "t4", "--batch", 2 * pair)["verdict"] == "fits"


def test_a_baseline_made_for_two_t4s_is_still_found():
    job = ("check", write_layer(), *TRAIN)
    run(*job, "--device", "t4", "--replicas", 2, "--batch", 4096, "--update-baseline")
    assert "over the baseline" in run(*job, "--device", "kaggle-t4x2", "--batch", 4096, status=1).stdout


@pytest.mark.parametrize(("device", "successor"), [("kaggle-p100", "kaggle-t4x2"), ("kaggle-v3-8", "kaggle-v5e-8")])
def test_a_retired_offer_names_what_replaces_it(device, successor):
    assert said(result_of(write_layer(), *TRAIN, "--device", device), f"retired: asking for it gives {successor}")
    assert any(line.startswith(device) and line.endswith("retired") for line in run("devices").stdout.splitlines())


@pytest.mark.parametrize(("device", "batch"), [("rx6800", 68), ("rx7900xtx", 100), ("apple-16", 42)])
def test_a_device_without_fused_attention_keeps_the_scores(device, batch):
    job = (sample("vit_base"), *TRAIN, "--resolution", 384, "--precision", "amp", "--batch", batch)
    fit = fit_of(*job, "--device", device)
    assert (fit["verdict"], fit["peak_bytes"]) == (
        "no",
        fit_of(*job, "--device", "t4", "--attention", "math")["peak_bytes"],
    )
    assert fit_of(*job, "--device", "mi300x")["peak_bytes"] < fit["peak_bytes"] / 1.8


def test_a_jetson_holds_its_operating_system():
    result = result_of(sample("resnet50"), *TRAIN, "--batch", 67, "--device", "orin-nano-8")
    assert result["devices"][0]["verdict"] != "fits" and said(result, "the operating system takes 1.46 GiB")


def test_a_desktop_card_may_drive_a_screen():
    desktop, server = result_of(write_layer(), *TRAIN, "--device", "rtx2080ti,t4")["devices"]
    assert desktop["required_bytes"] == server["required_bytes"]
    assert desktop["required_high_bytes"] - server["required_high_bytes"] == (512 + 900 - 942) * MIB


def test_the_range_covers_a_transformers_dropout():
    job = (write_transformer(layers=2), *T4, "--tokens", 512, "--batch", 16)
    plain, dropped = fit_of(*job), fit_of(*job, "--dropout", "usual")
    # In each layer: a mask and a copy of 12 x 512 x 512 weights, and two masks of 512 x 768.
    kept = 2 * 16 * (5 * 12 * 512 * 512 + 2 * 512 * 768)
    assert dropped["peak_bytes"] - plain["peak_bytes"] == kept
    assert plain["required_high_bytes"] >= fit_of(*job, "--dropout", "none")["required_high_bytes"] + kept


def write_heads(first_stride):
    weights = "float[8,3,1,1] a = {}, float[8,8,1,1] b = {}, float[5,8,1,1] c = {}, float[5,8,1,1] d = {}"
    return write_model(
        "d.onnx",
        f"""g (float[1,3,64,64] x) => (y) <{weights}, int64[3] flat = {{0, 5, -1}}> {{
          p = Conv<strides = [{first_stride}, {first_stride}]>(x, a) fine = Relu(p)
          q = Conv<strides = [2, 2]>(fine, b) coarse = Relu(q)
          r = Conv(fine, c) s = Conv(coarse, d) t = Reshape(r, flat) u = Reshape(s, flat) y = Concat<axis = 2>(t, u)
        }}""",
    )


def test_the_range_covers_a_detectors_label_assignment():
    job = (write_heads(8), *T4, "--batch", 32)
    assignment = 32 * 400 * (8 * 8 + 4 * 4) * 32  # images, boxes, locations and bytes
    result, without = result_of(*job), fit_of(*job, "--boxes", 0)
    assert said(result, "400 boxes") and said(result, "onnx_mem.export")
    assert result["peak_bytes"] == without["peak_bytes"]
    assert result["devices"][0]["required_high_bytes"] - without["required_high_bytes"] > assignment
    assert fit_of(*job, "--boxes", 400)["peak_bytes"] - without["peak_bytes"] == pytest.approx(assignment, rel=0.01)


@pytest.mark.parametrize("model", [lambda: write_heads(1), lambda: sample("unet"), lambda: sample("resnet50")])
def test_segmenters_and_classifiers_are_no_detectors(model):
    assert not said(result_of(model(), *T4), "detector")
    assert "is for a detector" in error_of(model(), *T4, "--boxes", 10)


@pytest.mark.parametrize(("mode", "factor"), [("default", 1.15), ("cuda-graphs", 1.45)])
def test_torch_compile_raises_only_the_high_end(mode, factor):
    job = (sample("resnet50"), *T4, "--batch", 64, "--context", "0")
    eager, compiled = fit_of(*job), result_of(*job, "--compiled", mode)
    assert said(compiled, "torch.compile")
    assert compiled["devices"][0]["required_bytes"] == eager["required_bytes"]
    assert compiled["devices"][0]["required_high_bytes"] / eager["required_high_bytes"] == pytest.approx(
        factor, abs=0.01
    )


def test_a_tpu_shows_its_real_peak_and_a_range_that_never_falls():
    batches = "256,384,448,512,640,768,1024,1536,2048"
    job = (sample("resnet50"), *TRAIN, "--precision", "amp", "--device", "tpu-v3", "--batch", batches)
    fits = [result["devices"][0] for result in run_json(*job)["results"]]
    assert all(fit["required_bytes"] == fit["peak_bytes"] for fit in fits)
    for end in ("required_low_bytes", "required_high_bytes"):
        assert [fit[end] for fit in fits] == sorted(fit[end] for fit in fits)
    assert (fits[3]["verdict"], fits[3]["required_bytes"] > 15.5 * GIB) == ("tight", True)


# Batches that ran on one TPU v3 core: a Kaggle thread of August 2020, and table 2 of the EfficientNetV2 paper.
@pytest.mark.parametrize(
    ("model", "side", "batch"),
    [
        ("b5", 256, 128),
        ("b5", 384, 64),
        ("b5", 512, 32),
        ("b5", 768, 16),
        ("b5", 1024, 8),
        ("b6", 512, 32),
        ("b6", 380, 128),
    ],
)
def test_no_published_tpu_run_is_refused(model, side, batch):
    size = ("--resolution", side, "--batch", batch, "--optimizer", "adam" if model == "b5" else "rmsprop")
    assert (
        fit_of(sample(f"efficientnet_{model}"), *TRAIN, "--precision", "amp", "--device", "tpu-v3", *size)["verdict"]
        != "no"
    )


def test_the_report_says_what_nvidia_smi_will_show():
    job = (sample("resnet50"), *T4, "--batch", 64)
    assert f"nvidia-smi will show about {fit_of(*job)['reserved_bytes'] / GIB:.2f} GiB on t4" in run(*job).stdout


def test_the_default_verdict_for_inference_holds_in_both_runtimes():
    job = (sample("efficientnet_b5"), "--input", "42x3x1024x1024", "--mode", "inference", "--device", "t4")
    default, ideal = result_of(*job), result_of(*job, "--runtime", "graph")
    real = {name: fit_of(*job, "--runtime", name) for name in ("onnxruntime", "pytorch")}
    fit = default["devices"][0]
    assert default["peak_bytes"] == fit["peak_bytes"] == ideal["peak_bytes"]
    assert "lower bound" in ideal["evidence"] and fit["verdict"] != "fits"
    assert fit["safe_batch"] == real[fit["set_by"]]["safe_batch"] == min(each["safe_batch"] for each in real.values())
    assert fit["required_high_bytes"] == max(each["required_high_bytes"] for each in real.values())
    assert f"is set by {fit['set_by']}" in run(*job).stdout
    run("check", *job, status=1)


@pytest.mark.parametrize("device", ["cpu:2GiB", "CPU: 2 gib", "cpu:2048MiB"])
def test_a_host_is_named_by_its_ram(device):
    fit = fit_of(write_layer(), "--mode", "inference", "--device", device)
    assert (fit["kind"], fit["capacity_bytes"], fit["set_by"]) == ("cpu", 2 * GIB, "onnxruntime")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--device", "cpu"), "cpu:2GiB"),
        (("--device", "cpu:2"), "cpu:2GiB"),
        (("--device", "cpu:2GiB", *TRAIN), "is for inference"),
        (("--session", "no-arena", *T4), "is for inference"),
        (("--session", "no-arena", "--runtime", "graph"), "is for inference"),
    ],
)
def test_what_a_host_cannot_do_is_refused(flags, words):
    assert words in error_of(write_layer(), *flags)


def test_fit_shows_a_deployer_what_the_process_then_needs():
    job = ("fit", sample("resnet50"), "--batch", 32, "--device", "cpu:600MiB")
    changes, text = run_json(*job)["changes"], run(*job).stdout
    assert any(change["flags"][0] == "--session" and "InferenceSession" in change["code"][-1] for change in changes)
    for change in changes:
        assert fit_of(*job[1:], "--mode", "inference", "--batch", 32, *change["flags"])["verdict"] == "fits"
        assert f"{change['required_bytes'] / MIB:.0f} MiB\n  {change['flags'][0]}" in text


def test_a_host_with_avx512_pads_channels_further_and_the_range_covers_it():
    graph = "g (float[1,4,512,512] x) => (y) <float[4,4,1,1] v = {}, float[4,1,1,1] w = {}> {"
    model = write_model("c.onnx", graph + " h = Conv(x, v) y = Conv<group = 4>(h, w) }")
    job = (model, "--batch", 16, "--mode", "inference", "--runtime", "onnxruntime", "--device", "cpu:8GiB")
    usual, wide = fit_of(*job), fit_of(*job, "--session", "avx512")
    # Two maps are alive, and a channel of one is 16 MiB.
    assert (usual["peak_bytes"] // MIB, wide["peak_bytes"] // MIB) == (2 * 8 * 16, 2 * 16 * 16)
    assert usual["required_high_bytes"] > wide["required_bytes"]
