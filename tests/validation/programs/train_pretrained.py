"""Trains a pretrained model under Trainer's defaults: train_pretrained.py MODEL CLASS BATCH SAMPLE.

SAMPLE is JSON with the shape of each of one sample's tensors.
"""

import json
import sys

import torch
import transformers

name, loader, batch, shapes = sys.argv[1], sys.argv[2], int(sys.argv[3]), json.loads(sys.argv[4])


class Classifier(torch.nn.Module):
    def __init__(self) -> None:
        import timm

        super().__init__()
        self.network = timm.create_model(name)

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": torch.nn.functional.cross_entropy(self.network(x), labels)}


model = Classifier() if loader == "timm" else getattr(transformers, loader).from_pretrained(name)
floats = ("x", "pixel_values", "input_values")
sample = {
    key: torch.ones(shape) if key in floats else torch.full(shape, 1 if not shape else 5)
    for key, shape in shapes.items()
}
settings = transformers.TrainingArguments("out", per_device_train_batch_size=batch, report_to="none")
transformers.Trainer(model, settings, train_dataset=[sample] * (100 * batch)).train()
