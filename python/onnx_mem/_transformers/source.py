"""Finds a model's config. That imports neither torch nor transformers, so a cached export answers quickly."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import re
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .._errors import ExportError
from .files import announce, cache_folder, drafting, key_of

Settings = dict[str, Any]

_CONFIGS = ("adapter_config.json", "config.json")
_TRUSTED_SECONDS = 24 * 3600  # after that, the hub is asked again
# The hub still answers to these ids from before it had owners. No other single word is sent to it.
_OLD_IDS = {
    "openai-community": r"gpt2(-medium|-large|-xl)?|openai-gpt",
    "google-bert": r"bert-(base|large)-[\w-]*(cased|chinese|masking|squad)",
    "distilbert": r"distil(gpt2|roberta-base|bert-base-[\w-]+)",
    "FacebookAI": r"(xlm-)?roberta-(base|large)(-mnli)?",
    "google-t5": r"t5-(small|base|large|3b|11b)",
    "albert": r"albert-(base|x{0,2}large)-v[12]",
    "xlnet": r"xlnet-(base|large)-cased",
    "almanach": r"camembert-base",
}


@dataclass(frozen=True)
class Source:
    location: str  # a config's file, or an id on the hub
    revision: str | None
    settings: Settings
    adapter: Settings | None = None  # peft's config, where the settings are those of its base

    @property
    def is_timm(self) -> bool:
        return "model_type" not in self.settings


def _parsed(file: Path) -> Settings:
    remedy = "help: name a hub id, or a folder that save_pretrained wrote"
    try:
        settings = json.loads(file.read_bytes())
    except OSError as error:
        raise ExportError(f"cannot read {file}: {error.strerror}\n  {remedy}") from error
    except ValueError as error:
        raise ExportError(f"{file} is not JSON: {error}\n  {remedy}") from error
    keys = ("model_type", "architecture", "peft_type")
    if not isinstance(settings, dict) or not any(isinstance(settings.get(key), str) for key in keys):
        raise ExportError(f"{file} has no model_type, so it is no config of transformers, timm or peft\n  {remedy}")
    return settings


def _on_disk(path: Path) -> Source:
    if path.suffix.lower() != ".json" or path.is_dir():
        folder = path if path.is_dir() else path.parent
        path = next((folder / name for name in _CONFIGS if (folder / name).exists()), folder / _CONFIGS[-1])
    return Source(str(path), None, _parsed(path))


def _downloaded(name: str, revision: str | None) -> Settings:
    import huggingface_hub
    from huggingface_hub.errors import RemoteEntryNotFoundError

    announce(f"looking up {name} on the Hugging Face hub (only its config is fetched)")
    try:
        try:
            file = huggingface_hub.hf_hub_download(name, "config.json", revision=revision)
        except RemoteEntryNotFoundError:
            file = huggingface_hub.hf_hub_download(name, "adapter_config.json", revision=revision)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ExportError(
            f"it is no folder, and the Hugging Face hub gave no config for it: {cause}\n"
            "  help: check the name and the network. For a gated or private model, run: hf auth login"
        ) from error
    return _parsed(Path(file))


def _on_hub(name: str, revision: str | None) -> Source:
    kept = cache_folder() / "configs" / f"{key_of(name, revision, os.environ.get('HF_ENDPOINT'))}.json"
    with contextlib.suppress(OSError, ExportError):
        if time.time() - kept.stat().st_mtime < _TRUSTED_SECONDS:
            return Source(name, revision, _parsed(kept))
    settings = _downloaded(name, revision)
    with drafting(kept) as draft:
        draft.write_text(json.dumps(settings))
    return Source(name, revision, settings)


def _named(name: str) -> Source:
    if os.path.exists(name):
        return _on_disk(Path(name))
    name, _, revision = name.partition("@")
    if "/" in name:
        return _on_hub(name, revision or None)
    for owner, pattern in _OLD_IDS.items():
        if re.fullmatch(pattern, name):
            return _on_hub(f"{owner}/{name}", revision or None)
    if not importlib.util.find_spec("timm"):
        raise ExportError(
            "there is no such file or folder\n"
            "  help: a model on the hub is OWNER/NAME; for timm's names, such as resnet50, run: pip install timm"
        )
    return Source(name, None, {"architecture": name})


def find_source(name: str) -> Source:
    source = _named(name)
    if "peft_type" not in source.settings:
        return source
    base = source.settings.get("base_model_name_or_path") or ""
    if not os.path.exists(base) and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", base):
        raise ExportError(
            f"the adapter's base, {base!r}, is not on this machine\n"
            "  help: name the base model itself, with --lora and the adapter's rank"
        )
    revision = source.settings.get("revision")
    return replace(_named(f"{base}@{revision}" if revision else base), adapter=source.settings)
