"""The full-size models that ort_arena.py runs, each with the input shape that it is exported and run at."""

from torch_export import Builder, adapted, from_timm, from_torchvision, from_transformers, logits_of

LRASPP = adapted(from_torchvision("lraspp_mobilenet_v3_large", weights_backbone=None), lambda m, x: m(x)["out"])
DISTILBERT = adapted(from_transformers("DistilBertForSequenceClassification"), logits_of)

# A shape of two axes is a batch of token ids.
MODELS: dict[str, tuple[Builder, tuple[int, ...]]] = {
    "resnet18": (from_torchvision("resnet18"), (12, 3, 224, 224)),
    "resnet50": (from_torchvision("resnet50"), (1, 3, 640, 640)),
    "densenet121": (from_torchvision("densenet121"), (6, 3, 224, 224)),
    "mobilenet_v2": (from_torchvision("mobilenet_v2"), (16, 3, 224, 224)),
    "squeezenet": (from_torchvision("squeezenet1_1"), (20, 3, 224, 224)),
    "shufflenet_v2": (from_torchvision("shufflenet_v2_x1_0"), (24, 3, 224, 224)),
    "lraspp": (LRASPP, (2, 3, 520, 520)),
    "efficientnet_b0": (from_timm("efficientnet_b0"), (1, 3, 1024, 1024)),
    "inception_v3": (from_timm("inception_v3"), (4, 3, 299, 299)),
    "convnext_tiny": (from_timm("convnext_tiny"), (4, 3, 224, 224)),
    "vit_small": (from_timm("vit_small_patch16_224"), (8, 3, 224, 224)),
    "swin_tiny": (from_timm("swin_tiny_patch4_window7_224"), (4, 3, 224, 224)),
    "mlp_mixer": (from_timm("mixer_s16_224"), (8, 3, 224, 224)),
    "distilbert": (DISTILBERT, (4, 256)),
}
