"""Exports one Keras model through tf2onnx, once for each shape given.

TensorFlow has an environment of its own (requirements-keras.txt), so architectures.py runs this as a program.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import keras
import tensorflow as tf
import tf2onnx
from keras import layers

Shape = tuple[int | None, ...]


def application(constructor: Callable[..., keras.Model], **settings: object) -> Callable[[Shape], keras.Model]:
    """Keras refuses a dynamic size for a model with its classifier on top."""
    return lambda shape: constructor(input_shape=shape, weights=None, include_top=False, **settings)


def unet(shape: Shape) -> keras.Model:
    image = keras.Input(shape)
    fine = layers.Conv2D(8, 3, padding="same", activation="relu")(image)
    middle = layers.SeparableConv2D(16, 3, padding="same", activation="relu")(layers.MaxPooling2D()(fine))
    coarse = layers.BatchNormalization()(layers.Conv2D(24, 3, strides=2, padding="same")(middle))
    middle = layers.Concatenate()([middle, layers.Conv2DTranspose(16, 3, strides=2, padding="same")(coarse)])
    fine = layers.Concatenate()([fine, layers.UpSampling2D(interpolation="bilinear")(middle)])
    return keras.Model(image, layers.Conv2D(4, 1, activation="softmax")(fine))


def bidirectional_lstm(shape: Shape) -> keras.Model:
    frames = keras.Input(shape)
    features = layers.Conv1D(24, 3, padding="same", activation="relu")(frames)
    features = layers.Bidirectional(layers.LSTM(20, return_sequences=True))(features)
    return keras.Model(frames, layers.Dense(10)(features))


def transformer(shape: Shape) -> keras.Model:
    frames = keras.Input(shape)
    x = layers.Dense(48)(frames)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(num_heads=4, key_dim=12)(x, x))
    x = layers.LayerNormalization()(x + layers.Dense(48)(layers.Dense(96, activation="relu")(x)))
    return keras.Model(frames, layers.Dense(10)(layers.GlobalAveragePooling1D()(x)))


MODELS: dict[str, Callable[[Shape], keras.Model]] = {
    "mobilenet": application(keras.applications.MobileNet, alpha=0.25),
    "mobilenet_v3": application(keras.applications.MobileNetV3Small),
    # tf2onnx would turn the constants of the preprocessing into graph inputs.
    "efficientnet_v2": application(keras.applications.EfficientNetV2B0, include_preprocessing=False),
    "unet": unet,
    "bilstm": bidirectional_lstm,
    "transformer": transformer,
}


def export(name: str, shape: Shape, path: Path) -> None:
    keras.backend.clear_session()  # layers are numbered from zero again, so every export has the same names
    model = MODELS[name](shape[1:])
    signature = [tf.TensorSpec(shape, tf.float32, name="input")]
    function = tf.function(lambda x: model(x, training=False), input_signature=signature)
    tf2onnx.convert.from_function(function, signature, opset=17, output_path=str(path))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("files", type=json.loads, help="a JSON object of path: shape, with null for a dynamic axis")
    options = parser.parse_args()
    for path, shape in options.files.items():
        export(options.name, tuple(shape), Path(path))


if __name__ == "__main__":
    main()
