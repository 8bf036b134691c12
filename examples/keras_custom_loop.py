"""Trains a small network with a loop of its own, which averages the gradients by `all_reduce`.

mpirun -n 2 python examples/keras_custom_loop.py
"""

import keras
import tensorflow as tf

import rdma_transport as rt
import rdma_transport.tensorflow as rtf

me = rt.init()
keras.utils.set_random_seed(me.rank)

model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(64, "tanh"), keras.layers.Dense(1)])
optimizer = keras.optimizers.SGD(0.05)
rtf.broadcast_variables(model.weights, root=0)


@tf.function
def train(inputs, targets):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(inputs, training=True) - targets))
    gradients = tape.gradient(loss, model.trainable_weights)
    loss, gradients = rtf.all_reduce((loss, gradients), op="mean")
    optimizer.apply(gradients, model.trainable_weights)
    return loss


for step in range(101):
    inputs = tf.random.normal((64, 8))
    loss = train(inputs, inputs[:, :1] - 2 * inputs[:, 1:2])
    if step % 20 == 0 and me.rank == 0:
        print(f"step {step:3}: loss: {loss:.4f}")
