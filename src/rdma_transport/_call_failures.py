"""The cause of a collective's failure, as the reason for an abort: `kind|peer|text`."""

from rdma_transport import _arguments, _errors
from rdma_transport._diagnosis import Ending

_KINDS: dict[str, type[_errors.TransportError]] = {
    "lost": _errors.PeerLostError,
    "timeout": _errors.TransferTimeoutError,
    "mismatch": _errors.TensorMismatchError,
}
# What went wrong at this member alone.
_OWN: dict[Ending, type[_errors.TransportError]] = {
    Ending.CLOSED: _errors.TransferCancelledError,
    Ending.NO_MEMORY: _errors.OutOfMemoryError,
    Ending.UNAVAILABLE: _errors.ConfigError,
}


def reason_for(error: BaseException, member: str, limit: int) -> bytes:
    """No member's name has a bar."""
    detail = f": {error}" if str(error) else ""
    reason = f"other|{member}|{member} gave up with {type(error).__name__}{detail}"
    for kind, error_class in _KINDS.items():
        if isinstance(error, error_class):
            reason = f"{kind}|{error.peer or ''}|{error} (as {member} found)"
    return _arguments.shorten(reason, limit)


def error_from(ending: Ending, call: str, step: int, detail: str) -> _errors.TransportError:
    if ending is not Ending.ABORTED:
        return _OWN.get(ending, _errors.TransportError)(f"{call} failed: {detail}", step=step)
    kind, _, rest = detail.partition("|")
    peer, _, text = rest.partition("|")
    error_class = _KINDS.get(kind, _errors.StepAbortedError)
    error = error_class(f"{call} failed: {text}", step=step, peer=peer or None)
    if isinstance(error, _errors.StepAbortedError):
        error.reason = text
    return error
