"""No option is dropped in silence: each changes the answer, is refused, or is named as unused."""

import json
import re
import subprocess

import pytest
from program import BINARY, run, write_model

MODEL = """g (float[2,3,32,32] x) => (y) <float[16,3,3,3] "stem.weight" = {}, float[16] "stem.bias" = {},
    float[16,64] "hidden.weight" = {}, float[64,10] "head.weight" = {}> {
  ["/stem/Conv"] map = Conv(x, "stem.weight", "stem.bias")
  ["/act/LeakyRelu"] active = LeakyRelu(map)
  ["/pool/GlobalAveragePool"] pooled = GlobalAveragePool(active)
  flat = Flatten(pooled)
  ["/hidden/MatMul"] hidden = MatMul(flat, "hidden.weight")
  ["/head/MatMul"] y = MatMul(hidden, "head.weight")
}"""
# A value that is not the default, for each option that takes one.
PAIRS = """
    input=4x3x32x32 batch=4 resolution=64 tokens=64 dim=n=2 value=v=2 bound=NonZero=2 shape=map:2x2 task=ctc
    precision=fp16 base=nf4 serve=prefill batches=padded session=no-pattern compiled=default remat=min budget=1MiB
    optimizer=sgd loss=mse lora=4 lora-targets=hidden lora-dropout=0.1 kbit=prepared loop=trainer shard=fsdp
    loss-chunks=2 aux-heads=1 pytorch=2.16 accumulate=2 zero-grad=late boxes=9 freeze=stem trainable=head buffers=train
    dropout=hidden attention=math batchnorm=restore activations=inplace replicas=2 context=2GiB memory-share=50%
    calibrate=150%@2 host-ram=8GiB shuffle-buffer=9 workers=2 prefetch=4 dataset=1GB dataset-samples=9 cache=decoded
"""
VALUES = dict(pair.split("=", 1) for pair in PAIRS.split())
# The scenarios below set the first three. The others do not ask about the model.
OTHERS = {"mode", "runtime", "device", "device-file", "format", "details", "output", "threads", "dump-after", "strict"}
SCENARIOS = [
    "--device t4",
    "--mode inference --device t4",
    "--mode inference --device cpu:2GiB",
    "--mode inference --runtime pytorch --device t4",
    "--mode inference --device tpu-v5e",
    "--mode train --device t4",
    "--mode train --runtime xla --device t4",
    "--mode train --runtime tensorflow --device t4",
    "--mode train --device tpu-v5e",
]


def options() -> list[list[str]]:
    listed = re.findall(r"^  --([a-z-]+)( \S)?", run("--help-all").stdout, re.MULTILINE)
    return [
        [f"--{name}", *([VALUES[name]] if takes_value else [])] for name, takes_value in listed if name not in OTHERS
    ]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_no_option_is_dropped_in_silence(scenario: str) -> None:
    command = [BINARY, write_model("net.onnx", MODEL), *scenario.split(), "--format", "json"]
    plain = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    silent = []
    for words in options():
        process = subprocess.run([*command, *words], capture_output=True, check=False)
        assert process.returncode in (0, 2), words
        if process.returncode == 0 and json.loads(process.stdout) == plain:
            silent.append(words[0])
    assert silent == []


def test_an_unused_option_is_named_under_the_answer() -> None:
    lines = run(
        write_model("net.onnx", MODEL), "--mode", "inference", "--lora", 8, "--device", "t4"
    ).stdout.splitlines()
    assert any("--lora is not used: it is for training" in line for line in lines[:4])
