"""The callback that keeps the ranks of `fit` alike."""

import logging
import sys
from typing import Any

import keras
import numpy as np

import rdma_transport as rt
import rdma_transport.tensorflow as rtf
from rdma_transport.keras import _building, _optimizer, _replicas

logger = logging.getLogger("rdma_transport")

_Logs = dict[str, Any]


def _optimizers(model: Any) -> list[Any]:
    """A model with its own `train_step` may have several."""
    attributes = sorted(vars(model).items())
    return [it for _, it in attributes if isinstance(it, keras.optimizers.Optimizer)]


def _find_endpoint(model: Any) -> rt.Endpoint:
    """Also checks that each optimizer in use averages its gradients."""
    optimizers = _optimizers(model)
    endpoints = [_optimizer.endpoint_of(it) for it in optimizers]
    found = next(filter(None, endpoints), None)
    plain = [it for it, endpoint in zip(optimizers, endpoints, strict=True) if endpoint is None]
    if found is None or any(it.built for it in plain):
        raise rt.ConfigError(
            f"the optimizer ({', '.join(it.name for it in plain)}) does not average gradients, so "
            "each rank would train a model of its own. Pass it to DistributedOptimizer; after "
            "load_model, call DistributedOptimizer(model.optimizer)"
        )
    return found


class Synchronize(keras.callbacks.Callback):  # type: ignore[misc]
    """Starts `fit` from the root's weights and optimizer state, and keeps the ranks alike.

    After each epoch it averages the metrics, and weights such as BatchNormalization's statistics.
    It runs before the other callbacks wherever it is listed, and uses the optimizer's endpoint.
    """

    # Whether this process's last `fit` raised.
    _unfinished = False

    def __init__(self, root: str | int = 0) -> None:
        super().__init__()
        self._root = root
        # Set while `fit` runs on more than one rank.
        self._endpoint: rt.Endpoint | None = None
        self._epoch = 0
        self._started = self._reconciled = False
        self._means: _Logs = {}
        self._last = keras.callbacks.LambdaCallback(on_train_end=lambda _: self._finish())

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        # Callbacks before this one would see their own rank's metrics, and decide differently.
        # Keras shows a callback its list only as the caller of this method.
        caller = sys._getframe(1).f_locals.get("self")
        if isinstance(caller, keras.callbacks.CallbackList):
            caller.callbacks.insert(0, caller.callbacks.pop(caller.callbacks.index(self)))
            if self._last not in caller.callbacks:
                caller.callbacks.append(self._last)

    def on_train_begin(self, logs: _Logs | None = None) -> None:
        may_be_behind, Synchronize._unfinished = Synchronize._unfinished, True
        endpoint = _find_endpoint(self.model)
        self._endpoint = endpoint if endpoint.size > 1 else None
        self._started, self._means = False, {}
        if self._endpoint:
            try:
                self._check_batch_counts(endpoint)
            except (rt.TensorMismatchError, rt.TransferTimeoutError):
                # That was the call which the others made after this rank had left its last fit.
                if not may_be_behind:
                    raise
                self._check_batch_counts(endpoint)
            self._train_without_xla()

    def _check_batch_counts(self, endpoint: rt.Endpoint) -> None:
        counts = np.zeros(endpoint.size, np.int64)
        counts[endpoint.rank] = self.params.get("steps") or 0
        counts = rtf.all_reduce(counts, name="the start of fit", endpoint=endpoint).numpy()
        known = {
            count: member for member, count in zip(endpoint.members, counts, strict=True) if count
        }
        if len(known) > 1:
            least, most = min(known), max(known)
            raise rt.ConfigError(
                f"{known[least]} has {least} batches in an epoch, but {known[most]} has {most}. "
                "Give every rank as many, or give fit() steps_per_epoch"
            )

    def _train_without_xla(self) -> None:
        """Keras chooses XLA by default where there is a GPU. Evaluating and predicting keep it."""
        model = self.model
        if model.jit_compile:
            logger.warning("fit runs without jit_compile, since XLA cannot compile a collective")
            model.jit_compile = False
            model.make_train_function(force=True)
            model.jit_compile = True

    def on_epoch_begin(self, epoch: int, logs: _Logs | None = None) -> None:
        self._epoch, self._reconciled = epoch, False

    def on_train_batch_begin(self, batch: int, logs: _Logs | None = None) -> None:
        """The start waits for the first batch: by then callbacks have restored what they will."""
        if self._started or not (endpoint := self._endpoint):
            return
        self._started = True
        model, train = self.model, self.model.train_function

        def start_and_train(batches: Any) -> Any:
            model.train_function = train
            batches = _building.build(model, batches)
            _find_endpoint(model)
            state = [it for optimizer in _optimizers(model) for it in optimizer.variables]
            name = f"the weights and optimizer state before epoch {self._epoch + 1}"
            variables = [*model.weights, *state]
            rtf.broadcast_variables(variables, self._root, name=name, endpoint=endpoint)
            return train(batches)

        model.train_function = start_and_train

    def _reconcile(self) -> None:
        """Runs once an epoch, before validation if there is any."""
        if self._endpoint and not self._reconciled:
            self._reconciled = True
            if weights := self.model.non_trainable_weights:
                _replicas.reconcile(weights, f"the end of epoch {self._epoch + 1}", self._endpoint)

    def on_test_begin(self, logs: _Logs | None = None) -> None:
        self._reconcile()

    def on_epoch_end(self, epoch: int, logs: _Logs | None = None) -> None:
        self._reconcile()
        if not self._endpoint or logs is None:
            return
        arrays = {key: np.asarray(value) for key, value in sorted(logs.items())}
        metrics = {key: it.astype(float) for key, it in arrays.items() if it.dtype.kind in "biuf"}
        name = f"the end of epoch {epoch + 1} (metrics: {', '.join(metrics)})"
        # With the 0.0, ranks meet here even if there is no metric.
        means, _ = rtf.all_reduce((metrics, 0.0), "mean", name=name, endpoint=self._endpoint)
        self._means = {key: it.numpy() if it.ndim else float(it) for key, it in means.items()}
        logs.update(self._means)
        self._check_learning_rates(self._endpoint)

    def _check_learning_rates(self, endpoint: rt.Endpoint) -> None:
        own = [float(it.learning_rate) for it in _optimizers(self.model)]
        rates = np.zeros((endpoint.size, len(own)))
        rates[endpoint.rank] = own
        rates = rtf.all_reduce(rates, name="the learning rates", endpoint=endpoint).numpy()
        # Processors may round a schedule differently.
        for rank, index in np.argwhere(~np.isclose(rates, rates[0], 1e-4, 0, equal_nan=True)):
            raise rt.ConfigError(
                f"{endpoint.members[0]} has the learning rate {rates[0, index]:g}, but "
                f"{endpoint.members[rank]} has {rates[rank, index]:g}, so their weights differ. "
                "Give every rank the callbacks that change it"
            )

    def on_train_end(self, logs: _Logs | None = None) -> None:
        if self._endpoint:
            # A rank that stops alone gives the others an error now, and not a wait.
            rtf.all_reduce(0.0, name="the end of fit", endpoint=self._endpoint)
        if logs is not None:
            logs.update(self._means)

    def _finish(self) -> None:
        """Runs after the other callbacks, of which some may have restored the root's weights."""
        endpoint, self._endpoint = self._endpoint, None
        if endpoint and self._started and (weights := self.model.weights):
            name = "the weights after fit"
            if _replicas.differing(weights, name, endpoint).numpy().any():
                rtf.broadcast_variables(weights, self._root, name=name, endpoint=endpoint)
        Synchronize._unfinished = False
