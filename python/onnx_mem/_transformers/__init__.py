"""Exports the training step of a pretrained model of transformers, timm or peft, from its config alone."""
