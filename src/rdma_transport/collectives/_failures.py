"""Carries the cause of a failure to the other members, as the reason for an abort."""

import rdma_transport as rt

_KINDS: dict[str, type[rt.TransportError]] = {
    "lost": rt.PeerLostError,
    "timeout": rt.TransferTimeoutError,
    "mismatch": rt.TensorMismatchError,
}


def list_names(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def reason_for(error: BaseException, member: str) -> str:
    """`kind|peer|text`. No member's name has a bar."""
    for kind, error_class in _KINDS.items():
        if isinstance(error, error_class):
            return f"{kind}|{error.peer or ''}|{error} (as {member} found)"
    detail = f": {error}" if str(error) else ""
    return f"other|{member}|{member} gave up with {type(error).__name__}{detail}"


def error_from(reason: str, call: str, step: int) -> rt.TransportError:
    kind, _, rest = reason.partition("|")
    peer, _, text = rest.partition("|")
    error_class = _KINDS.get(kind, rt.StepAbortedError)
    error = error_class(f"{call} failed: {text}", step=step, peer=peer or None)
    if isinstance(error, rt.StepAbortedError):
        error.reason = text
    return error
