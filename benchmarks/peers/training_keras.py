"""The workloads in Keras 3 on JAX, with its data-parallel distribution and several steps to an execution."""

import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from benchmarks.workload import Epoch, Workload

os.environ["KERAS_BACKEND"] = "jax"

import keras
from keras import layers

Weights = Mapping[str, np.ndarray]

_STEPS_PER_EXECUTION = 32


def epochs(work: Workload, devices: int) -> Epoch:
    distribution = keras.distribution.DataParallel(devices=jax.devices()[:devices]) if devices > 1 else None
    keras.distribution.set_distribution(distribution)
    keras.config.set_dtype_policy("float32" if work.precision == "float32" else f"mixed_{work.precision}")
    x, labels = work.data["x"], work.data["label"]
    inputs = keras.Input(x.shape[1:], dtype=x.dtype.name)
    model = keras.Model(inputs, _MODELS[work.name](work.weights(), inputs))
    model.compile(
        keras.optimizers.Adam(work.learning_rate, epsilon=1e-8),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        steps_per_execution=_STEPS_PER_EXECUTION,
    )

    def epoch(shuffle: bool) -> float:
        keras.distribution.set_distribution(distribution)
        return float(model.fit(x, labels, batch_size=work.batch_size, shuffle=shuffle, verbose=0).history["loss"][0])

    return epoch


def _loaded(layer: Any, x: Any, *arrays: np.ndarray) -> Any:
    y = layer(x)
    layer.set_weights(arrays)
    return y


def _dense(weights: Weights, name: str, x: Any, activation: str | None = None) -> Any:
    kernel, bias = weights[f"{name}/kernel"], weights[f"{name}/bias"]
    return _loaded(layers.Dense(len(bias), activation), x, kernel, bias)


def _conv_norm(kernel: np.ndarray, x: Any, stride: int = 1) -> Any:
    x = _loaded(layers.Conv2D(kernel.shape[-1], len(kernel), stride, "same", use_bias=False), x, kernel)
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x)


def _mlp(weights: Weights, x: Any) -> Any:
    return _dense(weights, "layers/2", _dense(weights, "layers/0", x, "relu"))


def _digits(weights: Weights, x: Any) -> Any:
    x = layers.ReLU()(_conv_norm(weights["conv1/kernel"], x))
    x = layers.ReLU()(_conv_norm(weights["conv2/kernel"], x, 2))
    return _dense(weights, "head", layers.Dropout(0.2)(layers.Flatten()(x)))


def _resnet(weights: Weights, x: Any) -> Any:
    x = layers.ReLU()(_conv_norm(weights["stem/conv/kernel"], x))
    for number in range(sum("first/conv" in name for name in weights)):
        first, second = (weights[f"blocks/{number}/{part}/conv/kernel"] for part in ("first", "second"))
        if (shortcut := weights.get(f"blocks/{number}/shortcut/conv/kernel")) is None:
            y = _conv_norm(first, x)
        else:  # With a stride, "same" would pad one side only.
            y = _loaded(layers.Conv2D(first.shape[-1], 3, 2, use_bias=False), layers.ZeroPadding2D(1)(x), first)
            x, y = _conv_norm(shortcut, x, 2), layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(y)
        x = layers.ReLU()(x + _conv_norm(second, layers.ReLU()(y)))
    return _dense(weights, "head", layers.GlobalAveragePooling2D()(x))


def _distilbert(weights: Weights, ids: Any) -> Any:
    """The layers of KerasHub's encoder."""
    words, heads = weights["words/embedding"], 12
    width = words.shape[1]

    def norm(name: str, x: Any) -> Any:
        return _loaded(layers.LayerNormalization(epsilon=1e-12), x, weights[f"{name}/scale"], weights[f"{name}/bias"])

    x = _loaded(layers.Embedding(*words.shape), ids, words) + weights["positions/embedding"][None, : ids.shape[1]]
    x = layers.Dropout(0.1)(norm("norm", x))
    for number in range(6):
        name, attention = f"blocks/{number}", layers.MultiHeadAttention(heads, width // heads, dropout=0.1)
        attended = attention(x, x)
        stored = [weights[f"{name}/{a}/{b}"] for a in ("query", "key", "value", "output") for b in ("kernel", "bias")]
        attention.set_weights([w.reshape(own.shape) for w, own in zip(stored, attention.weights, strict=True)])
        x = norm(f"{name}/attention_norm", x + attended)
        y = _dense(weights, f"{name}/contract", _dense(weights, f"{name}/expand", x, "gelu"))
        x = norm(f"{name}/feed_forward_norm", x + layers.Dropout(0.1)(y))
    return _dense(weights, "head", layers.Dropout(0.2)(_dense(weights, "pooler", x[:, 0], "relu")))


_MODELS = {"mlp": _mlp, "digits": _digits, "resnet": _resnet, "distilbert": _distilbert}
