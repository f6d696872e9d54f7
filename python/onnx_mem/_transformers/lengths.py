"""What a model's config and its tables of positions say about the length of a sequence."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

_TYPICAL_TOKENS = 2048
_WINDOW_KEYS = ("sliding_window", "attention_chunk_size", "local_attention")
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_target_positions")
_TABLE_NAMES = re.compile(r"(^|\.)(wpe|embed_positions|position_embeddings?|positions_embed)(\.weight)?$")
_MOST_SPARE_ROWS = 2


def counts(owner: Any, keys: Iterable[str]) -> list[int]:
    """Attributes are read, since some families derive them in properties, which to_dict() leaves out."""
    return [value for key in keys if type(value := getattr(owner, key, None)) is int and value > 0]


def most_positions(part: Any, config: Any) -> int | None:
    """The limit of a table that has a row for each position. Rotary and relative positions have none."""
    stated = counts(
        config, [key for key in (*config.to_dict(), *_LENGTH_KEYS) if "position" in key or key in _LENGTH_KEYS]
    )
    for name, table in (*part.named_parameters(), *part.named_buffers()):
        if table.dim() != 2 or not _TABLE_NAMES.search(name) or "vis" in name:
            continue
        if any(0 <= len(table) - limit <= _MOST_SPARE_ROWS for limit in stated):
            owner = part.get_submodule(name.rpartition(".")[0])
            # BART's table starts with spare rows, and RoBERTa counts positions from after its padding.
            padding = getattr(owner, "padding_idx", None)
            spare = getattr(owner, "offset", 0) or (padding + 1 if padding and "position_embeddings" in name else 0)
            return len(table) - int(spare)
    return None


@dataclass(frozen=True)
class Lengths:
    windows: tuple[int, ...] = ()
    typical: int = _TYPICAL_TOKENS
    longest: int = sys.maxsize

    @classmethod
    def of(cls, config: Any, positions: Iterable[int]) -> Lengths:
        stated = counts(config, _LENGTH_KEYS)
        typical = min([_TYPICAL_TOKENS, *stated, *positions])
        return cls(tuple(counts(config, _WINDOW_KEYS)), typical, max(stated, default=sys.maxsize))

    def recorded_for(self, tokens: int | None) -> tuple[int, int | None]:
        """A window's mask is built only for sequences that reach it, so each side of a window has its own export."""
        length = self.longest if tokens is None else tokens or self.typical
        least = max((size for size in self.windows if size <= length), default=0)
        return least, min((size - 1 for size in self.windows if size > length), default=None)
