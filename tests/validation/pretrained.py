"""Compares `onnx-mem NAME` with `onnx-mem run` on a plain Trainer script for the same model.

Each model has its type's default config. It runs in the environment of `./dev frameworks`.
Target: 18 of the 20 are answered, each within 5% with `--loop trainer`, and no run is above the default's range.
"""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import dataclass

import harness
from harness import mebibytes

TOLERANCE, LEAST_ANSWERED = 0.05, 0.9
DEVICE = {
    "id": "h200",
    "name": "H200",
    "vendor": "nvidia",
    "capability": 9.0,
    "capacity_bytes": 139 << 30,
    "replicas": 1,
    "lacks": [],
}
TOKENS = 384
IDS = {"input_ids": [TOKENS]}
EACH_TOKEN, EACH_SAMPLE = IDS | {"labels": [TOKENS]}, IDS | {"labels": []}
IMAGE, CLIP = {"pixel_values": [3, 224, 224], "labels": []}, {"input_values": [160_000]}


@dataclass(frozen=True)
class Case:
    loader: str  # a class of transformers, or "timm"
    batch: int
    sample: dict[str, list[int]]


CASES = {
    "gpt_bigcode": Case("GPTBigCodeForCausalLM", 8, EACH_TOKEN),
    "persimmon": Case("PersimmonForCausalLM", 1, EACH_TOKEN),
    "helium": Case("HeliumForCausalLM", 4, EACH_TOKEN),
    "xglm": Case("XGLMForCausalLM", 4, EACH_TOKEN),
    "ernie": Case("ErnieForMaskedLM", 16, EACH_TOKEN),
    "roformer": Case("RoFormerForMaskedLM", 8, EACH_TOKEN),
    "megatron-bert": Case("MegatronBertForSequenceClassification", 8, EACH_SAMPLE),
    "squeezebert": Case("SqueezeBertForSequenceClassification", 16, EACH_SAMPLE),
    "rembert": Case("RemBertForTokenClassification", 8, EACH_TOKEN),
    "nystromformer": Case("NystromformerForQuestionAnswering", 16, IDS | {"start_positions": [], "end_positions": []}),
    "data2vec-text": Case("Data2VecTextForMultipleChoice", 4, {"input_ids": [4, TOKENS], "labels": []}),
    "marian": Case("MarianMTModel", 8, EACH_TOKEN),
    "mvp": Case("MvpForConditionalGeneration", 4, EACH_TOKEN),
    "cvt": Case("CvtForImageClassification", 32, IMAGE),
    "swiftformer": Case("SwiftFormerForImageClassification", 64, IMAGE),
    "ijepa": Case("IJepaForImageClassification", 32, IMAGE),
    "sew": Case("SEWForCTC", 4, CLIP | {"labels": [128]}),
    "unispeech": Case("UniSpeechForSequenceClassification", 4, CLIP | {"labels": []}),
    "rdnet_tiny": Case("timm", 32, {"x": [3, 224, 224], "labels": []}),
    "starnet_s1": Case("timm", 64, {"x": [3, 224, 224], "labels": []}),
}


def model_of(name: str, options: argparse.Namespace) -> str:
    return name if CASES[name].loader == "timm" else str(options.folder / name)


def prepare(options: argparse.Namespace) -> bool:
    """write the configs, and record the script on each"""
    import transformers

    def record(name: str) -> str:
        case = CASES[name]
        if case.loader != "timm":
            transformers.AutoConfig.for_model(name, architectures=[case.loader]).save_pretrained(
                model_of(name, options)
            )
        request = options.folder / "request.json"
        arguments = [model_of(name, options), case.loader, str(case.batch), json.dumps(case.sample)]
        script = str(harness.ROOT / "tests" / "validation" / "programs" / "train_pretrained.py")
        output = str(options.folder / f"{name}.onnx")
        harness.write_json(request, {"script": script, "argv": arguments, "device": DEVICE, "output": output})
        done = subprocess.run([sys.executable, "-m", "onnx_mem._torch.run", request], capture_output=True, check=False)
        if done.returncode:
            raise RuntimeError(done.stderr.decode(errors="replace")[-400:])
        return "recorded"

    return harness.prepare_each(harness.choose(CASES, options.names), record)


def score(options: argparse.Namespace) -> bool:
    """compare the peaks from the config with those of the recordings"""
    from onnx_mem import ExportError
    from onnx_mem._transformers.cache import cached_export
    from onnx_mem._transformers.request import Request

    def device_of(*arguments: object) -> harness.Json:
        return harness.field(
            harness.ask(options.binary, *arguments, "--device", DEVICE["id"]), "results", 0, "devices", 0
        )

    names, errors, default_errors, above = harness.choose(CASES, options.names), [], [], 0
    for name in names:
        case, model = CASES[name], model_of(name, options)
        tokens = TOKENS if "input_ids" in case.sample else 0
        flags = [model, "--mode", "train", "--batch", case.batch, *(["--tokens", tokens] if tokens else [])]
        try:
            cached_export(Request(model, tokens))  # here, so that the libraries are imported once
            usual, trainer = device_of(*flags), device_of(*flags, "--loop", "trainer")
            truth = device_of(options.folder / f"{name}.onnx")
        except (harness.NoAnswer, ExportError) as refusal:
            print(f"{name}: {' '.join(str(refusal).split())[:300]}", flush=True)
            continue
        errors.append(trainer["peak_bytes"] / truth["peak_bytes"] - 1)
        default_errors.append(usual["peak_bytes"] / truth["peak_bytes"] - 1)
        above += truth["required_bytes"] > usual["required_high_bytes"]
        print(
            f"{name}: {mebibytes(truth['peak_bytes'])}; {errors[-1]:+.1%}, by default {default_errors[-1]:+.1%}",
            flush=True,
        )
    within, default_within = (sum(abs(error) <= TOLERANCE for error in each) for each in (errors, default_errors))
    print(
        f"pretrained: {len(errors)} of {len(names)} answered; within 5%: {within}, by default {default_within};"
        f" {above} above the range"
    )
    return len(errors) >= LEAST_ANSWERED * len(names) and within == len(errors) and not above


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = str(harness.ROOT / "python")
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    sys.path.insert(0, os.environ["PYTHONPATH"])
    script = harness.Script("pretrained", __doc__)
    script.add_prepare(prepare)
    script.add_score(score)
    script.run()
