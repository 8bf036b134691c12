"""Trains a small network with Keras's `fit`, on a share of the data in each process.

mpirun -n 2 python examples/keras_fit.py
"""

import keras
import numpy as np

import rdma_transport as rt
import rdma_transport.keras as rtk

me = rt.init()

inputs = np.random.default_rng(0).normal(size=(4096, 8)).astype(np.float32)
targets = inputs[:, :1] - 2 * inputs[:, 1:2]
# Every rank needs as many batches, so any rows left over are dropped.
rows = len(inputs) // me.size
mine = slice(me.rank * rows, (me.rank + 1) * rows)

model = keras.Sequential([keras.layers.Dense(64, "tanh"), keras.layers.Dense(1)])
model.compile(optimizer=rtk.DistributedOptimizer(keras.optimizers.Adam(0.01)), loss="mse")
model.fit(
    inputs[mine],
    targets[mine],
    batch_size=64,
    epochs=4,
    validation_split=0.125,
    callbacks=[rtk.Synchronize(), keras.callbacks.EarlyStopping(patience=2)],
    verbose=2 if me.rank == 0 else 0,
)
