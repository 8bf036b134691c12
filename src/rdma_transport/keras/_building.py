"""Makes the variables that `fit` would make in its first step, without taking that step."""

import itertools
from typing import Any

import keras
import tensorflow as tf


def has_own_step(model: Any) -> bool:
    return getattr(model.train_step, "__func__", None) is not keras.Model.train_step


def _trace_step(model: Any, spec: Any) -> None:
    # `fit` carries an input that is None as an Optional.
    spec = tf.nest.map_structure(lambda it: None if isinstance(it, tf.OptionalSpec) else it, spec)
    step = tf.autograph.experimental.do_not_convert(
        lambda data: model.distribute_strategy.run(model.train_step, args=(data,))
    )
    tf.function(step).get_concrete_function(spec)


def build(model: Any, batches: Any) -> Any:
    """Returns an iterator that has all of `batches`."""
    built = model.built and all(layer.built for layer in model.layers)
    if not model.run_eagerly and (has_own_step(model) or not built):
        _trace_step(model, batches.element_spec)
    elif not built and type(model).call is not keras.Model.call:
        # A model that runs eagerly may be one that cannot be traced.
        first = next(batches)
        model(keras.utils.unpack_x_y_sample_weight(first)[0])
        batches = itertools.chain([first], batches)
    if not has_own_step(model) and not model.optimizer.built:
        with keras.name_scope(model.optimizer.name):
            model.optimizer.build(model.trainable_weights)
        model.optimizer.built = True
    return batches
