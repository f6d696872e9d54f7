"""The image that a vision-language model gets with each sequence, and the tokens that it takes."""

from __future__ import annotations

import contextlib
import inspect
from dataclasses import dataclass
from typing import Any

import torch

_USUAL_SIDE = 448  # judged: for a model that takes images of any size


@dataclass(frozen=True)
class Images:
    inputs: dict[str, torch.Tensor]
    tokens: int  # of one image
    note: str


def _in_patches(model: Any, batch: int, resolution: tuple[int, ...]) -> Images:
    """Qwen2-VL and its kin take the patches of all images as rows, and merge neighbours into one token."""
    vision = model.config.vision_config
    patch, merged = vision.patch_size, vision.spatial_merge_size
    height, width = (merged * max(round(side / patch / merged), 1) for side in resolution or (_USUAL_SIDE,) * 2)
    row = getattr(vision, "in_channels", 3) * getattr(vision, "temporal_patch_size", 1) * patch**2
    inputs = {
        "pixel_values": torch.ones(batch * height * width, row, dtype=model.dtype),
        "image_grid_thw": torch.tensor([[1, height, width]] * batch),
    }
    size = f"of {height * patch}x{width * patch} px" + ("" if resolution else " (--resolution sets that)")
    return Images(inputs, height * width // merged**2, size)


def _whole(model: Any, batch: int, resolution: tuple[int, ...]) -> Images | None:
    vision = model.config.vision_config
    side = getattr(vision, "image_size", None)
    if not isinstance(side, int):
        return None
    takes_sizes = "image_sizes" in inspect.signature(model.get_image_features).parameters
    takes_any_size = takes_sizes and hasattr(vision, "rope_parameters")
    sides = (resolution or (_USUAL_SIDE,) * 2) if takes_any_size else (side, side)
    one = (getattr(vision, "num_channels", 3), *sides)
    original = resolution or sides
    shapes = [one, (1, *one)]  # some take several images for each sequence
    note = f"of {sides[0]}x{sides[1]} px" + (", to which the processor resizes it" if original != sides else "")
    if pinpoints := getattr(model.config, "image_grid_pinpoints", None):
        from transformers.models.llava_next.modeling_llava_next import image_size_to_num_patches

        shapes = [(image_size_to_num_patches(original, pinpoints, side), *one)]
        note = f"of {original[0]}x{original[1]} px, in {shapes[0][0]} tiles"
    needs_sizes = takes_any_size or bool(pinpoints)
    for shape in shapes:
        with contextlib.suppress(Exception), torch.no_grad():
            sizes = {"image_sizes": torch.tensor([original])} if needs_sizes else {}
            features = model.get_image_features(torch.zeros(1, *shape, dtype=model.dtype, device="meta"), **sizes)
            tokens = getattr(features, "pooler_output", features)[0].shape[:-1].numel()
            inputs = {name: each.repeat(batch, 1) for name, each in sizes.items()}
            return Images({"pixel_values": torch.ones(batch, *shape, dtype=model.dtype), **inputs}, tokens, note)
    return None


def images_for(model: Any, batch: int, resolution: tuple[int, ...]) -> Images | None:
    """None if the config does not tell how many tokens an image becomes."""
    if getattr(model.config, "image_token_id", None) is None or not hasattr(model, "get_image_features"):
        return None
    takes_patches = "image_grid_thw" in inspect.signature(model.forward).parameters
    return _in_patches(model, batch, resolution) if takes_patches else _whole(model, batch, resolution)
