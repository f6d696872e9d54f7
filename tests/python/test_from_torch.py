from typing import Any

import pytest

import onnx_mem

torch = pytest.importorskip("torch")
nn = torch.nn


class Restless(nn.Module):
    """Changes its buffers and draws random numbers even in eval mode."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Dropout())
        self.register_buffer("updated", torch.zeros(1))
        self.register_buffer("replaced", torch.zeros(1))

    def forward(self, x: Any) -> Any:
        self.updated.add_(1)
        self.replaced = self.replaced + 1
        return self.layers(x + torch.rand_like(x))


def state_of(model: Any) -> Any:
    tensors = {name: tensor.tolist() for name, tensor in model.state_dict().items()}
    return tensors, [module.training for module in model.modules()], torch.get_rng_state().tolist()


def test_the_model_is_left_unchanged() -> None:
    model = Restless()
    model.layers[1].eval()
    before = state_of(model)
    (result,) = onnx_mem.from_torch(model, torch.ones(1, 3, 8, 8), mode="inference", batch=5, device="t4")
    assert (result.model, list(result.inputs.values())) == ("Restless.onnx", [[5, 3, 8, 8]])
    assert state_of(model) == before


def test_a_failed_export_also_leaves_it_unchanged() -> None:
    model = Restless()
    before = state_of(model)
    with pytest.raises(RuntimeError, match="channels"):
        onnx_mem.from_torch(model, torch.ones(1, 2, 8, 8))
    assert state_of(model) == before


def test_equal_weights_are_counted_apart() -> None:
    model = nn.Sequential(*(nn.LayerNorm(512) for _ in range(3)))
    (result,) = onnx_mem.from_torch(model, {"input": torch.ones(2, 512)}, mode="train", device="t4")
    assert result.parameters == 3 * 2 * 512


def test_a_plan_goes_from_the_model_and_back() -> None:
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8)) for _ in range(6)))
    options = {"mode": "train", "batch": 4096, "remat": "min", "device": "t4"}
    report = onnx_mem.from_torch(model, torch.ones(1, 8), **options)
    with onnx_mem.apply_plan(model, report) as applied:
        assert applied.segments
        model(torch.ones(2, 8)).sum().backward()
        assert all(weight.grad is not None for weight in model.parameters())
        assert onnx_mem.from_torch(model, torch.ones(1, 8), **options)[0].peak_bytes == report[0].peak_bytes
