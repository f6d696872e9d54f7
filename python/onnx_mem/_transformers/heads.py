"""Chooses the class of transformers that a config describes."""

from __future__ import annotations

from typing import Any

from .._errors import ExportError

# app/options/settings.cpp lists the same tasks.
_TASKS = {
    "causal-lm": "AutoModelForCausalLM",
    "masked-lm": "AutoModelForMaskedLM",
    "seq2seq-lm": "AutoModelForSeq2SeqLM",
    "text-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "question-answering": "AutoModelForQuestionAnswering",
    "multiple-choice": "AutoModelForMultipleChoice",
    "image-classification": "AutoModelForImageClassification",
    "image-segmentation": "AutoModelForSemanticSegmentation",
    "audio-classification": "AutoModelForAudioClassification",
    "ctc": "AutoModelForCTC",
    "embedding": "AutoModel",
}
PEFT_TASKS = {
    "CAUSAL_LM": "causal-lm",
    "SEQ_2_SEQ_LM": "seq2seq-lm",
    "SEQ_CLS": "text-classification",
    "TOKEN_CLS": "token-classification",
    "QUESTION_ANS": "question-answering",
    "FEATURE_EXTRACTION": "embedding",
}


def _auto_class(name: str, config: Any) -> Any | None:
    import transformers

    auto = getattr(transformers, name)
    return auto if type(config) in auto._model_mapping or name in getattr(config, "auto_map", ()) else None


def _named_class(config: Any) -> Any | None:
    import transformers

    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        # Nobody trains a text or speech model further with the heads of its pretraining.
        is_replaced = name.endswith("ForPreTraining") and getattr(named, "main_input_name", "") != "pixel_values"
        if isinstance(config, getattr(named, "config_class", None) or ()) and not is_replaced:
            return named
    return None


def _usual_class(config: Any) -> Any:
    is_causal = getattr(config, "is_decoder", False) or any("CausalLM" in name for name in config.architectures or ())
    suits = {
        "AutoModelForImageTextToText": True,
        "AutoModelForSpeechSeq2Seq": config.is_encoder_decoder,
        "AutoModelForSeq2SeqLM": config.is_encoder_decoder,
        "AutoModelForMaskedLM": not config.is_encoder_decoder and not is_causal,
        "AutoModelForCausalLM": not config.is_encoder_decoder,
        **dict.fromkeys(("AutoModelForImageClassification", "AutoModelForCTC", "AutoModel"), True),
    }
    if found := next(filter(None, (_auto_class(name, config) for name in filter(suits.get, suits))), None):
        return found
    raise ExportError(f"transformers has no model for {config.model_type}\n  help: name its class in `architectures`")


def choose_class(config: Any, task: str) -> tuple[Any, bool]:
    """A model's class or an Auto class, and whether that is a guess."""
    if not task:
        named = _named_class(config)
        return named or _usual_class(config), named is None
    if chosen := _auto_class(_TASKS[task], config):
        return chosen, False
    tasks = ", ".join(each for each, name in _TASKS.items() if _auto_class(name, config))
    raise ExportError(f"{config.model_type} has no head for {task}\n  help: its tasks are {tasks}")
