"""Makes up one batch for a model: its inputs by their kind, and the labels that its head takes."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, field
from typing import Any

import torch

from .._errors import ExportError
from .images import images_for
from .models import Loaded
from .request import Request

_BATCH = 2
# Primes, which no width of a model is mistaken for.
_TOKENS, _LABELS = 37, 23
_CHOICES = 4
_USUAL_SIDE = 224
_DETECTOR_SIDE = 800
_SEGMENTER_SIDE = 512
# Judged: a clip of ten seconds at 16 kHz, and its transcript.
_CLIP_SAMPLES, _CLIP_FRAMES, _TRANSCRIPT = 160_000, 1000, 128
_FRAMES_PER_POSITION = 2  # the stride of the convolutions before Whisper's encoder
_PER_SAMPLE = ("SequenceClassification", "ImageClassification", "AudioClassification", "VideoClassification")


@dataclass
class Example:
    inputs: dict[str, Any] = field(default_factory=dict)
    has_loss: bool = False
    typical: dict[str, int] = field(default_factory=dict)  # the default length of each input of ids
    least_tokens: int = 1
    resolution: tuple[int, ...] = ()  # that was applied here, as no input can take it
    notes: list[str] = field(default_factory=list)


class _Maker:
    def __init__(self, loaded: Loaded, request: Request) -> None:
        self.loaded, self.request, self.example = loaded, request, Example()
        self.model, self.config = loaded.core, loaded.core.config
        self.head = type(self.model).__name__.rpartition("For")[2]
        self.takes = inspect.signature(self.model.forward).parameters
        self.batch = request.batch or _BATCH

    def given(self, name: str) -> tuple[int, ...]:
        inputs = self.request.inputs
        return inputs.get(name) or (inputs.get("", ()) if not self.example.inputs else ())

    def ids(self, name: str, typical: int, small: int, rows: tuple[int, ...] = ()) -> torch.Tensor:
        self.example.typical[name] = typical
        length = small
        if self.request.is_exact:
            is_first = len(self.example.typical) == 1
            length = (self.given(name) or ((is_first and self.request.tokens) or typical,))[-1]
        reserved = (getattr(self.config, key, None) for key in ("image_token_id", "pad_token_id", "eos_token_id"))
        word = min(set(range(3, 7)) - {each for each in reserved if isinstance(each, int)})
        return torch.full((self.batch, *rows, length), word)

    def values(self, name: str, *shape: int) -> None:
        shape = self.given(name)[1:] or shape
        self.example.inputs[name] = torch.ones(self.batch, *shape, dtype=self.model.dtype)

    def add_text(self) -> None:
        example, lengths = self.example, self.loaded.lengths
        has_images = hasattr(self.config, "vision_config") and "return_loss" not in self.takes
        images = images_for(self.model, self.batch, self.request.resolution) if has_images else None
        example.least_tokens += images.tokens if images else 0
        window, _ = lengths.recorded_for(self.request.tokens)
        small = max(example.least_tokens - 1 + _TOKENS, window + 1)
        small = min(small, self.loaded.positions.get("input_ids", small))
        rows = (_CHOICES,) if self.head == "MultipleChoice" else ()
        ids = example.inputs["input_ids"] = self.ids(
            "input_ids", max(lengths.typical, 2 * example.least_tokens), small, rows
        )
        if window:
            example.notes.append(f"the mask of the {window}-token attention window is counted")
        if self.config.is_encoder_decoder and self.head in _PER_SAMPLE:
            ids[:, -1] = self.config.eos_token_id  # where the classifier reads
        if images:
            ids[:, : images.tokens] = self.config.image_token_id
            example.inputs |= images.inputs
            example.resolution = self.request.resolution
            example.notes.append(
                f"each sequence holds one image {images.note}, which takes {images.tokens} of its tokens"
            )
        elif has_images:
            example.notes.append(
                "the sequences hold text only, since the config does not tell how many tokens an image takes. For a"
                " job with images, give its script to `onnx-mem run`"
            )
        for name in ("token_type_ids", "mm_token_type_ids"):
            if has_images and name in self.takes:
                example.inputs[name] = (ids == getattr(self.config, "image_token_id", -1)).long()

    def add_image(self) -> None:
        vision = getattr(self.config, "vision_config", None) or getattr(self.config, "encoder", self.config)
        usual = {"ObjectDetection": _DETECTOR_SIDE, "SemanticSegmentation": _SEGMENTER_SIDE}.get(self.head, _USUAL_SIDE)
        side = getattr(vision, "image_size", None) or usual
        sides = (self.request.is_exact and self.request.resolution) or ((side,) * 2 if isinstance(side, int) else side)
        frames = [vision.num_frames] if getattr(vision, "num_frames", 1) > 1 else []
        self.values("pixel_values", *frames, getattr(vision, "num_channels", 3), *sides)

    def add_audio(self, name: str) -> None:
        config = getattr(self.config, "encoder", self.config)
        bins = getattr(config, "num_mel_bins", None)
        if bins and hasattr(config, "max_source_positions"):
            self.values(name, bins, _FRAMES_PER_POSITION * config.max_source_positions)
            self.example.notes.append(
                "each sample is one clip of audio at its full length; the tokens are its transcript"
            )
            return
        if bins and hasattr(config, "max_length"):
            self.values(name, config.max_length, bins)
            return
        if stacked := getattr(config, "feature_projection_input_dim", None):
            self.values(name, _CLIP_FRAMES // 2, stacked)
        elif width := bins or getattr(config, "input_feat_per_channel", None):
            self.values(name, _CLIP_FRAMES, width)
        else:
            self.values(name, _CLIP_SAMPLES)
        self.example.notes.append(
            f"each clip is ten seconds of audio, unless --input {name}:SHAPE gives another length"
        )

    def per_sample(self) -> torch.Tensor:
        count = self.config.num_labels
        if self.config.problem_type in ("multi_label_classification", "regression") or count == 1:
            return torch.zeros(self.batch, count, dtype=self.model.dtype)
        return torch.zeros(self.batch, dtype=torch.int64)

    def labels(self) -> dict[str, Any]:
        inputs, head = self.example.inputs, self.head
        if head in _PER_SAMPLE:
            return {"labels": self.per_sample()}
        if head == "MultipleChoice":
            return {"labels": torch.zeros(self.batch, dtype=torch.int64)}
        if "start_positions" in self.takes:
            return {name: torch.zeros(self.batch, dtype=torch.int64) for name in ("start_positions", "end_positions")}
        if head == "SemanticSegmentation":
            return {"labels": torch.zeros(self.batch, *inputs["pixel_values"].shape[2:], dtype=torch.int64)}
        if "return_loss" in self.takes:
            return {"return_loss": True}
        predicts_tokens = head in ("CTC", "TokenClassification") or self.model.get_output_embeddings() is not None
        if "labels" not in self.takes or not predicts_tokens:
            return {}
        if "input_ids" not in inputs:
            typical = self.loaded.lengths.typical if self.config.is_encoder_decoder else _TRANSCRIPT
            return {"labels": self.ids("labels", typical, _LABELS)}
        if not self.config.is_encoder_decoder:
            return {"labels": torch.ones_like(inputs["input_ids"])}
        self.example.notes.append(
            "the labels are as long as the input, unless --input labels:SHAPE gives their own length"
        )
        length = inputs["input_ids"].shape[-1]
        return {"labels": self.ids("labels", min(length, self.loaded.positions.get("labels", length)), _LABELS)}

    def make(self) -> Example:
        main = self.model.main_input_name
        if main == "input_ids" or ("input_ids" in self.takes and hasattr(self.config, "vision_config")):
            self.add_text()
            if "return_loss" in self.takes and "pixel_values" in self.takes:
                self.add_image()
        elif main == "pixel_values":
            self.add_image()
        elif main in ("input_values", "input_features") or "input_values" in self.takes:
            self.add_audio("inputs" if main == "inputs" else main)
        else:
            raise ExportError(
                f"{type(self.model).__name__} takes `{main}`, and its config does not tell what that looks like\n"
                "  help: give a script that trains it to `onnx-mem run`"
            )
        labels = self.labels()
        if self.config.is_encoder_decoder and "decoder_input_ids" in self.takes and not labels:
            self.example.inputs["decoder_input_ids"] = self.ids(
                "decoder_input_ids", self.loaded.lengths.typical, _LABELS
            )
        # Labels come first where they are the only tokens, so that their length is the model's.
        is_led_by_labels = "labels" in self.example.typical and "input_ids" not in self.example.inputs
        self.example.inputs = labels | self.example.inputs if is_led_by_labels else self.example.inputs | labels
        self.example.has_loss = bool(labels) or self.head == "PreTraining"
        if not self.example.has_loss:
            self.example.notes.append("the model's own loss is not counted; `onnx-mem run` counts that of a script")
        return self.example


def example_for(loaded: Loaded, request: Request) -> Example:
    if not loaded.source.is_timm:
        return _Maker(loaded, request).make()
    channels, *sides = loaded.core.pretrained_cfg["input_size"]
    return Example(
        {"x": torch.ones(request.batch or _BATCH, channels, *((request.is_exact and request.resolution) or sides))}
    )
