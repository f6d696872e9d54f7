"""The code that `fit` prints for Trainer gives the peak that it promises."""

import json
from pathlib import Path

import pytest
from recordings import T4

import onnx_mem

L4 = T4 | {"id": "l4", "name": "L4", "capability": 8.9}
LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
BEFORE = """
import torch
from transformers import Trainer

name, max_length = {name!r}, 2048
"""
AFTER = """
ids = torch.full((max_length,), 5)
Trainer(model, args, train_dataset=[{"input_ids": ids, "labels": ids}] * 10_000).train()
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    (folder / "config.json").write_text(json.dumps(LLAMA))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PYTHONPATH", str(Path(onnx_mem.__file__).parents[1]))
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield str(folder)


# The driver's share is raised until the job needs the change.
@pytest.mark.parametrize(
    ("device", "options", "description"),
    [
        (L4, {"batch": 8}, "a smaller batch, accumulated"),
        (L4, {"batch": 6}, "checkpointed layers"),
        (L4, {"batch": 16, "context": "10GiB"}, "a shorter context"),
        (T4, {"batch": 2}, "LoRA"),
        (T4, {"batch": 1, "context": "10GiB"}, "QLoRA"),
        (L4, {"batch": 1, "context": "15GiB", "hold": "lora"}, "8-bit optimizer state"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_recipe_gives_its_peak(run, model, device, options, description):
    changes = onnx_mem.fit(model, device=device["id"], tokens=2048, **options).changes
    (change,) = (each for each in changes if each.description == description)
    outcome = run(BEFORE.format(name=model), "\n".join(change.code) + "\n", AFTER, device=device)
    assert outcome.first.peak == pytest.approx(change.peak_bytes, rel=0.05), change.code
