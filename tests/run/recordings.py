"""Reads a recording as docs/reference/recordings.md describes it."""

import functools
import itertools
import json
from dataclasses import dataclass
from pathlib import Path

import onnx

KIB, MIB, GIB = 2**10, 2**20, 2**30
T4 = {
    "id": "t4",
    "name": "Tesla T4",
    "vendor": "nvidia",
    "capability": 7.5,
    "capacity_bytes": 14912 * MIB,
    "replicas": 1,
}
TWO_T4 = T4 | {"replicas": 2}

# The weights are 4 KiB, so that the tests' own tensors, in MiB, decide each peak.
TINY = """
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

model = nn.Linear(32, 32, bias=False).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)

def mib(count):
    return torch.empty(count * 2**18, device="cuda")

def batches(count, size=4):
    return DataLoader(TensorDataset(torch.zeros(1, 32).expand(count * size, 32)), size)

def backward():
    loss = model(torch.ones(4, 32, device="cuda")).sum()
    loss.backward()
    return loss

def step():
    loss = backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss

"""


class Sample:
    def __init__(self, metadata, number, nodes):
        self.__dict__.update(metadata["samples"][number])
        self.sites = metadata["sites"]
        self.columns = {each.name: list(each.ints) for each in nodes[number].attribute}
        changes = ({a.name: list(a.ints) or a.i for a in node.attribute} for node in nodes if node.op_type == "Change")
        self._deaths = [each for each in changes if each["sample"] == number]

    def totals(self, kinds=(0, 2), deaths=None):
        changes = [0] * (len(self.columns["operator"]) + 1)
        rows = zip(*(self.columns[name] for name in ("birth", "death", "bytes", "kind")), strict=True)
        for index, (birth, death, size, kind) in enumerate(rows):
            if kind in kinds:
                changes[birth] += size
                changes[(deaths or {}).get(index, death)] -= size
        return list(itertools.accumulate(changes))

    @property
    def peak(self):
        return max(self.totals())

    @property
    def mib(self):
        return round(self.peak / MIB)

    @property
    def phase(self):
        step = self.totals().index(self.peak)
        return next(span["phase"] for span in self.spans if span["begin"] <= step < span["end"])

    @property
    def site(self):
        return self.sites[self.columns["site"][self.totals().index(self.peak)]]

    def bytes_by_role(self):
        step, sums = self.totals().index(self.peak), [0] * 4
        for birth, death, size, role in zip(
            *(self.columns[n] for n in ("birth", "death", "bytes", "role")), strict=True
        ):
            sums[role] += size * (birth <= step < death)
        return sums

    def change(self, kind):
        """Its line's text, and the peak after its remedy."""
        place = [change["kind"] for change in self.changes].index(kind)
        deaths = dict(zip(self._deaths[place]["storage"], self._deaths[place]["death"], strict=True))
        return self.sites[self.changes[place]["site"]]["source"], max(self.totals(deaths=deaths))


@dataclass
class Outcome:
    status: int
    errors: str
    path: Path

    @functools.cached_property
    def _model(self):
        assert self.status == 0, self.errors
        return onnx.load(self.path)

    @property
    def metadata(self):
        return json.loads({each.key: each.value for each in self._model.metadata_props}["onnx_mem.script"])

    @functools.cached_property
    def samples(self):
        metadata = self.metadata
        return [Sample(metadata, number, self._model.graph.node) for number in range(len(metadata["samples"]))]

    @property
    def first(self):
        return self.samples[0]

    @property
    def notes(self):
        return " ".join(self.first.notes)

    @property
    def refusal(self):
        assert self.status == 2 and not self.path.exists(), self.errors
        return self.errors
