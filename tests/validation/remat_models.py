"""The architectures that remat.py plans for. The batches are large enough for activations to set the peak."""

import runpy

import torch
from harness import ROOT
from torch import nn
from torch_export import adapted, from_timm, from_torchvision, from_transformers
from training_models import Subject

UNet = runpy.run_path(str(ROOT / "samples" / "export.py"))["UNet"]

LLAMA = from_transformers(
    "LlamaForCausalLM",
    vocab_size=1000,
    hidden_size=256,
    intermediate_size=688,
    num_hidden_layers=6,
    num_attention_heads=4,
    attn_implementation="eager",
)


def uncached_logits(model: nn.Module, ids: torch.Tensor) -> torch.Tensor:
    return model(input_ids=ids, use_cache=False).logits


SUBJECTS = {
    "unet": Subject(lambda: UNet(width=32), (32, 3, 128, 128)),
    "resnet50": Subject(from_torchvision("resnet50"), (64, 3, 224, 224)),
    "vit": Subject(from_timm("vit_tiny_patch16_224"), (64, 3, 224, 224)),
    "efficientnet": Subject(from_timm("efficientnet_b0"), (64, 3, 224, 224)),
    "convnext": Subject(from_timm("convnext_atto"), (64, 3, 224, 224)),
    "densenet": Subject(from_timm("densenet121", block_config=(4, 6, 8, 4)), (64, 3, 224, 224)),
    "swin": Subject(from_timm("swin_tiny_patch4_window7_224"), (32, 3, 224, 224)),
    "mlp_mixer": Subject(from_timm("mixer_s16_224"), (64, 3, 224, 224), dynamo=True),
    "mobilenet_v2": Subject(from_torchvision("mobilenet_v2"), (64, 3, 224, 224), dynamo=True),
    "llama": Subject(adapted(LLAMA, uncached_logits), (32, 256), dynamo=True, dynamic=True, tokens=True),
}
