"""Builds the model that a config describes, on the meta device."""

from __future__ import annotations

import difflib
from dataclasses import dataclass, field
from typing import Any

import torch

from .._errors import ExportError
from .heads import PEFT_TASKS, choose_class
from .lengths import Lengths, most_positions
from .request import Request
from .source import Source


@dataclass
class Loaded:
    source: Source
    model: Any  # what is called, with any adapters
    core: Any  # the same without peft's wrapper
    loader: str = ""
    lengths: Lengths = field(default_factory=Lengths)
    positions: dict[str, int] = field(default_factory=dict)  # by input
    notes: list[str] = field(default_factory=list)


def create_timm_model(name: str, **arguments: Any) -> Any:
    import timm

    try:
        with torch.device("meta"):
            return timm.create_model(name, **arguments).train()
    except RuntimeError:  # some constructors compute their widths with tensors, which needs data
        return timm.create_model(name, **arguments).to("meta").train()


def _build_timm(source: Source, request: Request) -> Loaded:
    import timm

    name, settings = source.settings["architecture"], source.settings
    if not timm.is_model(name):
        near = "".join(
            f"did you mean `{each}`? " for each in difflib.get_close_matches(name, timm.list_models(), 1, 0.8)
        )
        raise ExportError(
            f"there is no such file or folder, and timm has no model {name!r}\n"
            f"  help: {near}give the path of an .onnx file, or a model on the hub as OWNER/NAME"
        )
    if request.task not in ("", "image-classification"):
        raise ExportError(f"timm's models have no head for {request.task}\n  help: leave out the task")
    arguments = {key: settings[key] for key in ("num_classes", "global_pool") if key in settings}
    arguments |= settings.get("model_args", {})
    stated = settings.get("pretrained_cfg") or vars(timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg())
    channels, *sides = stated.get("input_size", (3, 224, 224))
    if stated.get("fixed_input_size"):
        sides = (request.is_exact and list(request.resolution)) or sides
    overlay = {"input_size": (channels, *sides)}
    model = create_timm_model(name, pretrained_cfg_overlay=overlay, **arguments)
    return Loaded(source, model, model, notes=[f"The model is timm's {name}."])


def _load_config(source: Source, request: Request) -> Any:
    import transformers

    family, settings = source.settings["model_type"], dict(source.settings)
    settings.pop("quantization_config", None)
    if "auto_map" in settings and request.trust_remote_code:
        folder = source.location.removesuffix("config.json")
        config = transformers.AutoConfig.from_pretrained(
            folder or ".", revision=source.revision, trust_remote_code=True
        )
    elif family in transformers.CONFIG_MAPPING:
        config = transformers.CONFIG_MAPPING[family].from_dict(settings)
    elif "auto_map" in settings:
        raise ExportError(
            "it needs code from its own repository, which is not run unasked\n"
            "  help: read that code, then add --trust-remote-code, or trust_remote_code=True in Python"
        )
    else:
        raise ExportError(
            f"transformers {transformers.__version__} does not know the model type {family!r}\n"
            "  help: pip install --upgrade transformers"
        )
    # A config can name kernels on the hub, which are code too.
    config._attn_implementation = config._experts_implementation = None
    config.return_dict = True
    for part in (config, config.get_text_config()):
        part.use_cache = False
    _fill_in_tokens(config)
    if request.is_exact and request.resolution:
        _resize(config, request.resolution)
    return config


def _fill_in_tokens(config: Any) -> None:
    """Scripts take these from the tokenizer where the config has none."""
    for key in ("pad_token_id", *(["decoder_start_token_id"] if config.is_encoder_decoder else [])):
        for part in (config, config.get_text_config()):
            if getattr(part, key, None) is None:
                setattr(part, key, 0)


def _resize(config: Any, resolution: tuple[int, ...]) -> None:
    """An image model gets a table of positions for the new size. A vision-language model's processor resizes."""
    part = getattr(config, "encoder", config)
    if isinstance(side := getattr(part, "image_size", None), int | list | tuple):
        is_square = resolution[0] == resolution[-1] and isinstance(side, int)
        part.image_size = resolution[0] if is_square else tuple(resolution)


def _positions(model: Any) -> dict[str, int]:
    config = model.config
    parts = {"input_ids": model}
    if config.is_encoder_decoder:
        parts = {"labels": model.get_decoder()}
        parts |= {"input_ids": model.get_encoder()} if model.main_input_name == "input_ids" else {}
    limits = {name: most_positions(part, part.config.get_text_config()) for name, part in parts.items()}
    return {name: limit for name, limit in limits.items() if limit}


def _add_adapters(loaded: Loaded, adapter: dict[str, Any]) -> None:
    import peft

    # Some ways to start the adapters need the base's weights.
    settings = {key: value for key, value in adapter.items() if key != "init_lora_weights"}
    config = peft.PeftConfig.from_peft_type(**settings | {"inference_mode": False})
    with torch.device("meta"):
        loaded.model = peft.get_peft_model(loaded.core, config).train()
    loaded.loader = "Auto" + type(loaded.model).__name__
    loaded.notes.append(f"The base is {loaded.source.location}, with the adapters of the adapter's config.")


def _build_transformer(source: Source, request: Request) -> Loaded:
    config = _load_config(source, request)
    task = request.task
    if source.adapter and not task and not hasattr(config, "vision_config") and not hasattr(config, "num_mel_bins"):
        task = PEFT_TASKS.get(source.adapter.get("task_type") or "", "")
    chosen, is_guess = choose_class(config, task)
    dtype = next(filter(None, (getattr(each, "dtype", None) for each in (config, config.get_text_config()))), None)
    with torch.device("meta"):
        if hasattr(chosen, "from_config"):
            model = chosen.from_config(
                config, dtype=dtype or torch.float32, trust_remote_code=request.trust_remote_code
            )
        else:
            model = chosen._from_config(config, dtype=dtype or torch.float32)
    positions = _positions(model.train())
    own = [positions[name] for name in ("input_ids", "labels") if name in positions][:1]
    loaded = Loaded(source, model, model, chosen.__name__, Lengths.of(config.get_text_config(), own), positions)
    if not task:
        why = "the config names no head to train, so the model is" if is_guess else "as the config says, the model is"
        loaded.notes.append(f"{why} {type(model).__name__}; --task chooses another head")
    if source.adapter:
        _add_adapters(loaded, source.adapter)
    return loaded


def build(source: Source, request: Request) -> Loaded:
    return _build_timm(source, request) if source.is_timm else _build_transformer(source, request)
