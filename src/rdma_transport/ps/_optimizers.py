"""The optimizers' options and definitions. Their loops are in native/."""

import abc
import fnmatch
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import rdma_transport as rt
from rdma_transport.ps import _native
from rdma_transport.ps._checks import real
from rdma_transport.ps._layout import Array

LearningRate = float | Callable[[int], float]
Groups = Mapping[str, Mapping[str, Any]]
_Options = dict[str, Any]


class Optimizer(abc.ABC):
    """An update that treats each element by itself, so that tensors can be cut anywhere."""

    # The names of the arrays of state that it needs for each parameter. They start at zero.
    slots: tuple[str, ...] = ()

    @abc.abstractmethod
    def update(
        self, name: str, step: int, param: Array, grad: Array, state: Mapping[str, Array]
    ) -> None:
        """Changes `param` and `state` in place. It may overwrite `grad`.

        The arrays are one flat block of the tensor `name`, and `step` counts from 0. A step can be
        undone and run again, so whatever must last belongs in `state`.
        """


class State(dict[str, Array]):
    """The arrays of state of a block or of some rows, and what else an update must know of them."""

    # How many steps have had a gradient for the tensor before.
    updates = 0
    is_sparse = False


def _check_betas(label: str, betas: Any) -> tuple[float, float]:
    try:
        first, second = betas
    except (TypeError, ValueError):
        raise rt.ConfigError(f"{label} must be two numbers, not {betas!r:.80}") from None
    return real(f"{label}[0]", first, below=1), real(f"{label}[1]", second, below=1)


def _check_option(name: str, value: Any, where: str) -> Any:
    if name == "betas":
        return _check_betas(f"{where}betas", value)
    if name == "nesterov":
        if value not in (True, False):
            raise rt.ConfigError(f"{where}nesterov must be True or False, not {value!r:.80}")
        return bool(value)
    return value if name == "lr" and callable(value) else real(f"{where}{name}", value)


class _BuiltIn(Optimizer):
    """It has options by group, and a learning rate that may be a function of the step."""

    def __init__(self, groups: Groups | None, **defaults: Any) -> None:
        self._defaults = self._check(defaults, defaults, "")
        if not isinstance(groups, Mapping | None):
            raise rt.ConfigError(f"groups must map patterns to options, not be {groups!r:.80}")
        self._groups: dict[str, _Options] = {}
        for pattern, options in (groups or {}).items():
            if not (isinstance(pattern, str) and isinstance(options, Mapping)):
                raise rt.ConfigError(
                    'groups must map patterns to options, as in {"*.bias": {"weight_decay": 0}}, '
                    f"not {pattern!r:.80} to {options!r:.80}"
                )
            self._groups[pattern] = self._check(options, defaults, f"in the group {pattern!r}, ")
        self._by_name: dict[str, _Options] = {}
        self._rates: dict[int, tuple[int, float]] = {}

    @staticmethod
    def _check(options: Mapping[str, Any], defaults: _Options, where: str) -> _Options:
        for name in options:
            if name not in defaults:
                raise rt.ConfigError(f"{where}{name!r:.80} is none of {', '.join(defaults)}")
        checked = {
            it: _check_option(it, value, where) for it, value in {**defaults, **options}.items()
        }
        if checked.get("nesterov") and not checked["momentum"]:
            raise rt.ConfigError(f"{where}nesterov needs a momentum")
        return checked

    def __repr__(self) -> str:
        def show(options: _Options) -> _Options:
            return {it: "<by step>" if callable(value) else value for it, value in options.items()}

        shown = show(self._defaults)
        if self._groups:
            shown["groups"] = {pattern: show(it) for pattern, it in self._groups.items()}
        return f"{type(self).__name__}({', '.join(f'{it}={value}' for it, value in shown.items())})"

    def _options(self, name: str) -> _Options:
        if name not in self._by_name:
            matches = (
                it for pattern, it in self._groups.items() if fnmatch.fnmatchcase(name, pattern)
            )
            self._by_name[name] = next(matches, self._defaults)
        return self._by_name[name]

    def _rate(self, lr: LearningRate, step: int) -> float:
        if not callable(lr):
            return lr
        latest = self._rates.get(id(lr))
        if latest is None or latest[0] != step:
            latest = self._rates[id(lr)] = (step, real(f"lr({step})", lr(step)))
        return latest[1]

    def update(
        self, name: str, step: int, param: Array, grad: Array, state: Mapping[str, Array]
    ) -> None:
        options = self._options(name)
        rate = self._rate(options["lr"], step)
        if not isinstance(state, State):
            state = State(state)
            state.updates = step
        self._apply(options, rate, param, np.ascontiguousarray(grad, param.dtype), state)

    @abc.abstractmethod
    def _apply(
        self, options: _Options, rate: float, param: Array, grad: Array, state: State
    ) -> None:
        pass


class SGD(_BuiltIn):
    """As `torch.optim.SGD`."""

    def __init__(
        self,
        lr: LearningRate = 1e-3,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        groups: Groups | None = None,
    ) -> None:
        super().__init__(
            groups, lr=lr, momentum=momentum, weight_decay=weight_decay, nesterov=nesterov
        )
        if any(it["momentum"] for it in (self._defaults, *self._groups.values())):
            self.slots = (*self.slots, "momentum_buffer")

    def _apply(
        self, options: _Options, rate: float, param: Array, grad: Array, state: State
    ) -> None:
        momentum = options["momentum"]
        _native.update(
            *("momentum" if momentum else "sgd", param, grad, state.get("momentum_buffer")),
            rate=rate,
            decay=options["weight_decay"],
            beta1=momentum,
            nesterov=options["nesterov"],
        )


class Adam(_BuiltIn):
    """As `torch.optim.Adam`, and for sparse gradients as `torch.optim.SparseAdam`."""

    slots: tuple[str, ...] = ("exp_avg", "exp_avg_sq")
    _decouples_decay = False

    def __init__(
        self,
        lr: LearningRate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        groups: Groups | None = None,
    ) -> None:
        super().__init__(groups, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)

    def _apply(
        self, options: _Options, rate: float, param: Array, grad: Array, state: State
    ) -> None:
        (first, second), decay = options["betas"], options["weight_decay"]
        # Both bias corrections are folded into scalars. SparseAdam does not correct eps.
        root = math.sqrt(1 - second ** (state.updates + 1))
        _native.update(
            *("adam", param, grad, state["exp_avg"], state["exp_avg_sq"]),
            rate=rate * root / (1 - first ** (state.updates + 1)),
            decay=0 if self._decouples_decay else decay,
            shrink=1 - rate * decay if self._decouples_decay else 1,
            beta1=first,
            beta2=second,
            eps=options["eps"] * (1 if state.is_sparse else root),
        )


class AdamW(Adam):
    """As `torch.optim.AdamW`."""

    _decouples_decay = True

    def __init__(
        self,
        lr: LearningRate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        groups: Groups | None = None,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay, groups=groups)


class Adagrad(_BuiltIn):
    """As `torch.optim.Adagrad`."""

    slots: tuple[str, ...] = ("sum",)

    def __init__(
        self,
        lr: LearningRate = 1e-2,
        *,
        weight_decay: float = 0.0,
        eps: float = 1e-10,
        groups: Groups | None = None,
    ) -> None:
        super().__init__(groups, lr=lr, weight_decay=weight_decay, eps=eps)

    def _apply(
        self, options: _Options, rate: float, param: Array, grad: Array, state: State
    ) -> None:
        decay, eps = options["weight_decay"], options["eps"]
        _native.update("adagrad", param, grad, state["sum"], rate=rate, decay=decay, eps=eps)


def check_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"the optimizer must be a ps.Optimizer, such as ps.Adam(), not {optimizer!r:.80}"
        )
    slots: object = optimizer.slots
    if not (
        isinstance(slots, tuple | list)
        and all(isinstance(slot, str) and slot.isidentifier() for slot in slots)
        and len(set(slots)) == len(slots)
    ):
        raise rt.ConfigError(f"slots must be a tuple of distinct identifiers, not {slots!r:.80}")


def describe_optimizer(optimizer: Optimizer) -> str:
    """What can be compared between servers."""
    kind = repr(optimizer) if isinstance(optimizer, _BuiltIn) else type(optimizer).__name__
    return f"{kind} with slots {sorted(optimizer.slots)}"


def why_not_sparse(optimizer: Optimizer, name: str) -> str:
    """Empty if the optimizer is defined for a sparse gradient of this tensor."""
    kind = type(optimizer).__name__
    if not isinstance(optimizer, _BuiltIn) or type(optimizer).update is not _BuiltIn.update:
        return f"{kind} has no definition for one; use ps.SGD, ps.Adam or ps.Adagrad"
    for option in ("weight_decay", "momentum"):
        if optimizer._options(name).get(option):
            return (
                f"{kind} with {option} changes every row at every step; "
                f"give it a group with {option}=0"
            )
    return ""


def unused_patterns(optimizer: Optimizer, names: list[str]) -> list[str]:
    patterns = optimizer._groups if isinstance(optimizer, _BuiltIn) else ()
    return [it for it in patterns if not fnmatch.filter(names, it)]
