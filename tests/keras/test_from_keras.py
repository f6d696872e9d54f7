"""Each architecture takes seconds to export, once, so most tests share `network`."""

import importlib.util

import keras
import numpy as np
import pytest
from keras import layers

import onnx_mem
from onnx_mem._keras import api

TRAIN = {"mode": "train", "device": "t4", "batch": 8}
# The exporter would drop or merge these weights, if it were given them as they are.
BLANK = {"kernel_initializer": "zeros"}


@pytest.fixture(autouse=True)
def float32():
    keras.config.set_dtype_policy("float32")


@pytest.fixture
def passed(monkeypatch):
    """The options of the latest run of the program, which still runs."""
    latest, run_in = {}, api.run_in

    def spy(folder, command, models, options):
        latest.clear()
        latest.update({name: value for name, value in options.items() if value})
        return run_in(folder, command, models, options)

    monkeypatch.setattr(api, "run_in", spy)
    return latest


def network():
    image = keras.Input((32, 48, 3), name="pixels")
    x = layers.Rescaling([0.5, 0.25, 0.125], name="scale")(image)
    x = layers.Conv2D(16, 3, padding="same", name="stem", **BLANK)(x)
    x = layers.ReLU(name="relu")(layers.BatchNormalization(name="norm")(x))
    x = layers.Conv2D(16, 3, padding="same", groups=4, activation="relu", name="grouped", **BLANK)(x)
    backbone = keras.Model(image, layers.SpatialDropout2D(0.1, name="spatial")(x), name="backbone")
    image = keras.Input((32, 48, 3), name="image")
    x = layers.Conv2D(16, 3, padding="same", activation="relu", name="neck", **BLANK)(backbone(image))
    x = layers.GlobalAveragePooling2D(name="pool")(layers.Dropout(0.5, name="drop")(x))
    return keras.Model(image, layers.Dense(16, name="head", dtype="float32", **BLANK)(x), name="net")


def count(weights):
    return sum(int(np.prod(weight.shape)) for weight in weights)


def test_a_mixed_model_is_swept_on_a_gpu_and_a_tpu():
    keras.config.set_dtype_policy("mixed_float16")
    backbone = keras.applications.MobileNet(input_shape=(224, 224, 3), include_top=False, weights=None, pooling="avg")
    model = keras.Sequential([backbone, keras.layers.Dropout(0.2), keras.layers.Dense(104, activation="softmax")])
    model.compile(optimizer="adam", loss="sparse_categorical_crossentropy")
    report = onnx_mem.from_keras(model, mode="train", resolution=[224, 384, 512], device=["t4", "tpu-v3"])
    batches = {(name, *each.resolution): device.max_batch for each in report for name, device in each.devices.items()}
    assert {(result.runtime, result.precision) for result in report} == {("xla", "amp")}
    assert report[0].trainable_parameters == pytest.approx(count(model.trainable_weights), rel=0.01)
    for device in ("t4", "tpu-v3"):
        small, medium, large = (batches[device, side, side] for side in (224, 384, 512))
        assert small > medium > large >= 16
    assert len(batches) == 6


def test_a_plain_model_brings_its_size_and_dropout(passed):
    (result,) = onnx_mem.from_keras(network(), **TRAIN)
    assert result.inputs == {"image": [8, 32, 48, 3]}
    assert passed == TRAIN | {"runtime": "xla", "precision": "fp32", "resolution": (32, 48), "dropout": ["net.neck"]}
    assert result.model == "net.onnx"


def test_the_model_is_left_as_it_was():
    keras.config.set_dtype_policy("mixed_bfloat16")
    model = network()
    model.get_layer("backbone").trainable = False
    config, weights = model.to_json(), model.get_weights()
    onnx_mem.from_keras(model, **TRAIN)
    assert model.to_json() == config
    assert all(map(np.array_equal, model.get_weights(), weights))
    assert keras.config.dtype_policy().name == "mixed_bfloat16"


def test_frozen_layers(passed):
    model = network()
    (whole,) = onnx_mem.from_keras(model, **TRAIN)
    backbone = model.get_layer("backbone")
    backbone.trainable = False
    (frozen,) = onnx_mem.from_keras(model, **TRAIN)
    assert passed["freeze"] == ["net.backbone"]
    assert frozen.trainable_parameters == count(model.trainable_weights)
    assert frozen.peak_bytes < whole.peak_bytes

    backbone.get_layer("grouped").trainable = True
    (thawed,) = onnx_mem.from_keras(model, **TRAIN)
    assert thawed.trainable_parameters == count(model.trainable_weights)


@pytest.mark.parametrize(
    ("policy", "precision"), [("mixed_float16", "amp"), ("mixed_bfloat16", "amp"), ("bfloat16", "bf16")]
)
def test_the_dtype_policy(passed, policy, precision):
    keras.config.set_dtype_policy(policy)
    model = network()
    model.compile("sgd")  # under mixed_float16, inside a LossScaleOptimizer
    (result,) = onnx_mem.from_keras(model, **TRAIN)
    assert result.precision == precision
    assert passed["optimizer"] == "sgd"


@pytest.mark.parametrize(
    ("loss", "word"),
    [
        ("sparse_categorical_crossentropy", "cross-entropy"),
        (keras.losses.BinaryCrossentropy(), "bce"),
        (keras.losses.CategoricalFocalCrossentropy(), "focal"),
        (keras.losses.dice, "dice"),
        (["mae"], "mse"),
    ],
)
def test_the_loss(passed, loss, word):
    model = network()
    model.compile(loss=loss)
    onnx_mem.from_keras(model, **TRAIN)
    assert passed["loss"] == word


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("AdamW", {"use_ema": True}, {"optimizer": "adamw", "ema": True}),
        ("Nadam", {"gradient_accumulation_steps": 4}, {"optimizer": "adam", "accumulate": 4}),
        ("SGD", {"momentum": 0.9}, {"optimizer": "momentum", "no_weight_decay": True}),
        ("RMSprop", {}, {"optimizer": "rmsprop"}),
        ("RMSprop", {"centered": True}, {"optimizer": "adam"}),
    ],
)
def test_the_optimizer(passed, name, settings, expected):
    model = network()
    model.compile(getattr(keras.optimizers, name)(**settings))
    onnx_mem.from_keras(model, **TRAIN)
    assert {
        key: passed[key] for key in passed.keys() & {"optimizer", "ema", "accumulate", "no_weight_decay"}
    } == expected


def test_what_cannot_be_carried_gives_a_warning():
    model = network()
    model.compile(keras.optimizers.Adam(amsgrad=True), "poisson")
    with pytest.warns(UserWarning, match="loss poisson"), pytest.warns(UserWarning, match="state of this Adam"):
        onnx_mem.from_keras(model, **TRAIN)


def test_the_caller_overrides(passed):
    model = network()
    model.get_layer("backbone").trainable = False
    model.compile(keras.optimizers.SGD(use_ema=True), "mse")
    chosen = {"precision": "amp", "optimizer": "adam", "loss": "bce", "resolution": 64, "runtime": "pytorch"}
    onnx_mem.from_keras(model, **TRAIN, **chosen, freeze=None, dropout=None, ema=False)
    assert passed == TRAIN | chosen
    (result,) = onnx_mem.from_keras(model, mode="train", input=(2, 96, 96, 3), trainable="net.head")
    assert result.trainable_parameters == count(model.get_layer("head").weights)


def test_the_caller_s_own_mistake_is_an_error():
    with pytest.raises(onnx_mem.AnalysisError, match="matches no module"):
        onnx_mem.from_keras(network(), **TRAIN, freeze=["net.absent"])


def test_inference_and_the_overview():
    model = network()
    model.get_layer("backbone").trainable = False
    model.compile("adam", "mse")
    assert [result.mode for result in onnx_mem.from_keras(model, mode="inference")] == ["inference"]
    assert {result.mode for result in onnx_mem.from_keras(model)} == {"inference", "train"}


def test_a_notebook_s_own_layers_at_a_fixed_size(passed):
    class Block(layers.Layer):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.attend = layers.MultiHeadAttention(2, 8, dropout=0.1, name="attend")
            self.first, self.second = layers.Dense(16), layers.Dense(16)

        def call(self, x):
            return x + self.second(self.first(self.attend(x, x)))

    block = Block(name="block")
    stack = [
        keras.Input((16, 16, 3)),
        layers.RandomFlip(),
        layers.Lambda(lambda x: keras.ops.tanh(x)),
        layers.Conv2D(16, 4, strides=4),
        layers.Reshape((16, 16)),
        block,
        layers.Flatten(),
        layers.Dense(16),
    ]
    model = keras.Sequential(stack, name="own")
    block.first.trainable = False
    (result,) = onnx_mem.from_keras(model, **TRAIN)
    assert list(result.inputs.values()) == [[8, 16, 16, 3]]
    assert "resolution" not in passed
    assert passed["dropout"] == ["own.block.attend.softmax"]
    assert result.trainable_parameters == count(model.trainable_weights)


def test_refusals(monkeypatch):
    with pytest.raises(TypeError, match=r"keras\.Model"):
        onnx_mem.from_keras("model.keras")
    with pytest.raises(onnx_mem.ExportError, match=r"keras\.Input"):
        onnx_mem.from_keras(keras.Sequential([layers.Dense(4)]))
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == "tf2onnx" else find_spec(name))
    with pytest.raises(onnx_mem.ExportError, match="pip install tf2onnx"):
        onnx_mem.from_keras(network())
