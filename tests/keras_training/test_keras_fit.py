"""Two ranks, each with half of every batch, against one process with whole batches."""

import os
import signal

import numpy as np
import pytest
from keras_ranks import keras, on_ranks, rtf, rtk, tf
from numpy.testing import assert_allclose, assert_array_equal

import rdma_transport as rt
from rdma_transport import collectives

pytestmark = [pytest.mark.framework, pytest.mark.slow]

BATCH = 8
_random = np.random.default_rng(0)
X = _random.normal(size=(4 * BATCH, 3)).astype(np.float32)
Y = X[:, :1] - 2 * X[:, 1:2]
IDS = _random.integers(0, 6, size=(len(X), 3))


def dense(*between, built=True):
    layers = [keras.layers.Dense(4, "tanh"), *between, keras.layers.Dense(1)]
    return keras.Sequential([keras.Input((3,)), *layers] if built else layers)


def embedding():
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((3,), dtype="int64"),
            layers.Embedding(9, 2),
            layers.Flatten(),
            layers.Dense(1),
        ]
    )


def seeded(seed, make):
    keras.utils.set_random_seed(seed)
    return make()


def fit_half(model, rank, x=X, y=Y, callbacks=(), **options):
    options = {"batch_size": BATCH // 2, "epochs": 2, "shuffle": False, "verbose": 0, **options}
    callbacks = [*callbacks, rtk.Synchronize()]
    return model.fit(x[rank::2], y[rank::2], callbacks=callbacks, **options).history


def fit_whole(model, x=X, y=Y, **options):
    options = {"batch_size": BATCH, "epochs": 2, "shuffle": False, "verbose": 0, **options}
    return model.fit(x, y, **options).history


def state(model):
    return [it.numpy() for it in (*model.weights, *model.optimizer.variables)]


def assert_same_on_both(arrays):
    for array in arrays:
        assert_array_equal(*collectives.all_gather(array))


def assert_close(arrays, wanted, tolerance=1e-5):
    for got, one in zip(arrays, wanted, strict=True):
        assert_allclose(got, one, rtol=10 * tolerance, atol=tolerance)


def adam(**options):
    return keras.optimizers.Adam(0.05, **options)


def sgd(**options):
    return keras.optimizers.SGD(0.1, momentum=0.9, **options)


# The model, its input, the optimizer, and what else `compile` is given.
RECIPES = {
    "clipping and weight decay": (dense, X, lambda: sgd(global_clipnorm=0.5, weight_decay=0.1), {}),
    "accumulation and EMA": (
        dense,
        X,
        lambda: sgd(gradient_accumulation_steps=2, use_ema=True, ema_momentum=0.5, clipvalue=0.2),
        {},
    ),
    "steps_per_execution": (dense, X, adam, {"steps_per_execution": 3}),
    "jit_compile": (dense, X, adam, {"jit_compile": True}),
    "sparse": (embedding, IDS, adam, {}),
    "sparse and eager": (embedding, IDS, sgd, {"run_eagerly": True}),
    "not built": (lambda: dense(built=False), X, adam, {}),
    "not built and eager": (lambda: dense(built=False), X, sgd, {"run_eagerly": True}),
}


@pytest.mark.parametrize("recipe", RECIPES)
@on_ranks(2)
def test_two_ranks_end_with_the_weights_of_one_process(rank, recipe):
    make, x, optimizer, options = RECIPES[recipe]
    model = seeded(rank, make)
    model.compile(rtk.DistributedOptimizer(optimizer()), "mse", **options)
    history = fit_half(model, rank, x)
    assert model.jit_compile == options.get("jit_compile", False)
    assert_same_on_both(state(model))
    if rank == 0:
        alone = seeded(0, make)
        alone.compile(optimizer(), "mse")
        assert_close([history["loss"]], [fit_whole(alone, x)["loss"]])
        assert_close(state(model), state(alone))


@pytest.mark.parametrize("nesting", ["by compile", "inside", "outside"])
@on_ranks(2)
def test_an_overflow_on_one_rank_skips_the_step_on_all(rank, nesting):
    def scaled(optimizer):
        return keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=2.0**15)

    keras.mixed_precision.set_global_policy("mixed_float16")
    # The fourth row is rank 1's, and only its gradient is too large for float16.
    y = Y / 20
    y[3] = 1000
    x = X / 20
    optimizer = {
        "by compile": lambda: rtk.DistributedOptimizer(sgd()),
        "inside": lambda: scaled(rtk.DistributedOptimizer(sgd())),
        "outside": lambda: rtk.DistributedOptimizer(scaled(sgd())),
    }[nesting]()
    model = seeded(rank, dense)
    model.compile(optimizer, "mse")
    fit_half(model, rank, x, y)
    assert (int(model.optimizer.iterations), float(model.optimizer.dynamic_scale)) == (6, 2.0**13)
    assert_same_on_both(state(model))
    if rank == 0 and nesting == "by compile":
        alone = seeded(0, dense)
        alone.compile(sgd(), "mse")
        fit_whole(alone, x, y)
        assert_close(state(model), state(alone), 1e-3)


@pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])
@on_ranks(2)
def test_a_missing_gradient_counts_as_zero_unless_no_rank_has_one(rank, graph):
    def make():
        values = {"shared": np.ones(2), "head": np.ones((2, 2)), "table": np.ones((4, 2))}
        values |= {"scalar": 1.0, "unused": np.ones(2)}
        return {name: keras.Variable(it, dtype="float32") for name, it in values.items()}

    def term(variables, name):
        values = tf.gather(variables[name], [1, 3, 1]) if name == "table" else variables[name]
        return tf.reduce_sum(tf.square(values))

    def step(optimizer, variables, names, share):
        with tf.GradientTape() as tape:
            loss = share * sum((term(variables, name) for name in names), tf.zeros(()))
        listed = list(variables.values())
        optimizer.apply(tape.gradient(loss, listed), listed)

    # What each rank's loss depends on, step by step.
    steps = [
        (("shared", "head"), ("shared", "table", "scalar")),
        (("shared", "head"), ("shared", "head")),
        (("shared", "head"), ()),
    ]
    ours, optimizer = make(), rtk.DistributedOptimizer(adam(weight_decay=0.5))
    alone, plain = make(), adam(weight_decay=0.5)

    def our_step(names):
        step(optimizer, ours, names, 1.0)
        return tf.identity(ours["head"])

    our_step = tf.function(our_step, autograph=False) if graph else our_step
    for names in steps:
        head = our_step(names[rank])
        step(plain, alone, names[0] + names[1], 0.5)
        assert_close([head], [alone["head"]])
    assert_array_equal(ours["unused"], 1)
    assert_close([*ours.values(), *optimizer.variables], [*alone.values(), *plain.variables])


@on_ranks(2)
def test_float8_scales_take_the_largest_of_the_ranks_values(rank):
    scale = keras.Variable([1.0, 1.0])
    scale.overwrite_with_gradient = True
    rtk.DistributedOptimizer(sgd()).apply([tf.constant([2.0 + rank, 5.0 - rank])], [scale])
    assert_array_equal(scale, [3, 5])


@on_ranks(2)
def test_a_subclassed_model_with_an_absent_input_and_an_unused_weight(rank):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.unused = keras.layers.Dense(1), self.add_weight((2,), "ones")

        def call(self, inputs):
            assert inputs["mask"] is None
            return self.dense(inputs["values"])

    model = Model()
    model.compile(rtk.DistributedOptimizer(sgd(weight_decay=0.1)), "mse")
    inputs = {"values": X[rank::2], "mask": None}
    model.fit(inputs, Y[rank::2], BATCH, callbacks=[rtk.Synchronize()], verbose=0)
    assert int(model.optimizer.iterations) == 2
    assert_array_equal(model.unused, 1)
    assert_same_on_both(state(model))


@on_ranks(2)
def test_a_model_with_its_own_step_and_two_optimizers(rank):
    class Pair(keras.Model):
        def __init__(self, wrap):
            super().__init__()
            self.first, self.second = keras.layers.Dense(2), keras.layers.Dense(1)
            self.one, self.another = wrap(sgd()), wrap(adam())

        def train_step(self, data):
            for layer, optimizer in ((self.first, self.one), (self.second, self.another)):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean(tf.square(self.second(self.first(data[0])) - data[1]))
                optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)
            return {"error": loss}

    model = seeded(rank, lambda: Pair(rtk.DistributedOptimizer))
    model.compile()
    history = fit_half(model, rank)
    assert_same_on_both(model.get_weights())
    if rank == 0:
        alone = seeded(0, lambda: Pair(lambda optimizer: optimizer))
        alone.compile()
        assert_close([history["error"]], [fit_whole(alone)["error"]])
        assert_close(model.get_weights(), alone.get_weights())


@on_ranks(2)
def test_callbacks_decide_alike_wherever_synchronize_is_listed(rank):
    """By its own validation data, rank 0 would always improve and rank 1 never."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "zeros")])
    model.compile(rtk.DistributedOptimizer(keras.optimizers.SGD(0.01)), "mse")
    ones = np.ones((BATCH, 1), np.float32)
    callbacks = [
        keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=1),
        keras.callbacks.EarlyStopping(patience=2),
    ]
    validation = (ones, ones * (-3 if rank else 1))
    history = fit_half(model, rank, ones, ones, callbacks, epochs=9, validation_data=validation)
    assert_allclose(history["learning_rate"], [0.01, 0.01, 0.005])
    weight = model.get_weights()[0].item()
    assert_allclose(history["val_loss"][-1], ((weight - 1) ** 2 + (weight + 3) ** 2) / 2, 1e-5)


@on_ranks(2)
def test_batch_statistics_are_averaged_before_validation_and_dropout_is_not_shared(rank):
    normalize, dropout = keras.layers.BatchNormalization(momentum=0.0), keras.layers.Dropout(0.5)
    model = keras.Sequential([keras.Input((3,)), normalize, dropout, keras.layers.Dense(1)])
    model.compile(rtk.DistributedOptimizer("sgd"), "mse")
    history = fit_half(model, rank, validation_data=(X, Y))
    assert_allclose(normalize.moving_mean, X[-BATCH:].mean(axis=0), atol=1e-6)
    assert_same_on_both(state(model))
    assert_allclose(history["val_loss"][-1], model.evaluate(X, Y, BATCH // 2, verbose=0), 1e-6)
    assert not np.array_equal(*collectives.all_gather(dropout(tf.ones(64), training=True)))


@pytest.mark.parametrize("file", ["model.keras", "model.weights.h5"])
@on_ranks(2)
def test_training_resumes_from_what_rank_0_loaded(rank, file, tmp_path):
    def make():
        model = dense()
        model.compile(rtk.DistributedOptimizer(adam()), "mse")
        return model

    first, resumed = make(), make()
    fit_half(first, rank, epochs=1)
    if rank == 0 and file == "model.keras":
        first.save(tmp_path / file)
        resumed = keras.saving.load_model(tmp_path / file)
        with pytest.raises(rt.ConfigError, match="after load_model, call DistributedOptimizer"):
            fit_half(resumed, rank)
        rtk.DistributedOptimizer(resumed.optimizer)
    elif rank == 0:
        first.save_weights(tmp_path / file)
        resumed.optimizer.build(resumed.trainable_weights)
        resumed.load_weights(tmp_path / file)
    for model in (first, resumed):
        fit_half(model, rank, initial_epoch=1)
    assert int(resumed.optimizer.iterations) == 8
    assert_close(state(resumed), state(first), 0)


@on_ranks(2)
def test_ranks_that_are_out_of_step_are_told_so(rank):
    model = dense()
    model.compile(rtk.DistributedOptimizer(sgd()), "mse")
    options = {"callbacks": [rtk.Synchronize()], "verbose": 0, "shuffle": False}
    batches = tf.data.Dataset.from_tensor_slices((X, Y)).batch(BATCH).take(3 + rank)
    with pytest.raises(rt.ConfigError, match=r"worker:0 has 3 batches .*, but worker:1 has 4"):
        model.fit(batches, **options)
    cause = "worker:0 called .* end of epoch 1.*worker:1 called .* gradients.* as many batches"
    with pytest.raises(tf.errors.OpError if rank else rt.TensorMismatchError, match=cause):
        model.fit(batches.filter(lambda *_: True), **options)
    with pytest.raises(rt.TensorMismatchError, match=r"before epoch 1.*before epoch 2"):
        model.fit(batches.take(2), epochs=2, initial_epoch=rank, **options)
    cause = "worker:0 called .* the end of fit.*worker:1 called .* gradients"
    with pytest.raises(tf.errors.OpError if rank else rt.TensorMismatchError, match=cause):
        model.fit(batches.take(2), epochs=1 + rank, **options)


@on_ranks(2)
def test_a_callback_on_one_rank_never_leaves_the_ranks_apart_in_silence(rank):
    model = dense()
    model.compile(rtk.DistributedOptimizer(sgd()), "mse")
    # The loss falls, so the greatest is the first epoch's.
    restore = keras.callbacks.EarlyStopping("loss", patience=9, mode="max", restore_best_weights=1)
    fit_half(model, rank, callbacks=[] if rank else [restore], epochs=3)
    assert_same_on_both(model.get_weights())
    if not rank:
        assert_close(model.get_weights(), restore.best_weights, 0)
    schedule = keras.callbacks.LearningRateScheduler(lambda epoch: 0.25 if epoch else 0.1)
    with pytest.raises(rt.ConfigError, match=r"worker:0 has .* rate 0.25, but worker:1 has 0.1,"):
        fit_half(model, rank, callbacks=[] if rank else [schedule])


@on_ranks(2)
def test_ranks_can_fit_again_after_one_alone_raised(rank):
    model = dense()
    model.compile(rtk.DistributedOptimizer(sgd()), "mse")
    failing = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: 1 / (1 - rank))
    cause = "by zero" if rank else "worker:1 called .* the start of fit"
    with pytest.raises(ZeroDivisionError if rank else tf.errors.OpError, match=cause):
        fit_half(model, rank, callbacks=[failing])
    fit_half(model, rank)
    assert_same_on_both(state(model))


@pytest.mark.parametrize("eager", [False, True], ids=["graph", "eager"])
@on_ranks(2)
def test_without_synchronize_the_ranks_must_start_alike(rank, eager):
    model = dense()
    model.compile(rtk.DistributedOptimizer(sgd()), "mse", run_eagerly=eager)
    with pytest.raises(rt.ConfigError if eager else tf.errors.OpError, match="different weights"):
        model.train_on_batch(X[rank::2], Y[rank::2])
    rtf.broadcast_variables(model.weights)
    model.train_on_batch(X[rank::2], Y[rank::2])
    assert int(model.optimizer.iterations) == 1
    assert_same_on_both(state(model))


@on_ranks(1)
def test_one_process_alone_trains_as_plain_keras_does(rank):
    ours, plain = seeded(0, dense), seeded(0, dense)
    ours.compile(rtk.DistributedOptimizer(sgd()), "mse", jit_compile=True)
    plain.compile(sgd(), "mse", jit_compile=True)
    assert fit_whole(ours, callbacks=[rtk.Synchronize()]) == fit_whole(plain)
    assert_close(state(ours), state(plain), 0)
    with pytest.raises(TypeError, match="give a Keras 3 optimizer"):
        rtk.DistributedOptimizer(keras.optimizers.SGD)


def fit_until_rank_1_dies(rank):
    before = []

    def die(batch, logs):
        before[:] = state(model)
        if (rank, batch) == (1, 2):
            os.kill(os.getpid(), signal.SIGKILL)

    model = dense()
    model.compile(rtk.DistributedOptimizer(sgd(weight_decay=0.1)), "mse")
    with pytest.raises(tf.errors.OpError, match=r"PeerLostError: .*worker:1"):
        fit_half(model, rank, callbacks=[keras.callbacks.LambdaCallback(on_batch_begin=die)])
    assert int(model.optimizer.iterations) == 2
    assert_close(state(model), before, 0)


def test_killing_one_rank_gives_the_other_an_error_that_names_it(ranks):
    ranks.start(fit_until_rank_1_dies)
    ranks.finish(0)
    assert ranks.processes[1].process.exitcode == -signal.SIGKILL
