"""Checks of libfabric and its devices, on a host that would use them."""

from rdma_transport import _core
from rdma_transport._cluster import cards, local_ranks, ofi
from rdma_transport._errors import ConfigError
from rdma_transport._settings import Settings
from rdma_transport.doctor import _cards, _trial
from rdma_transport.doctor._finding import Finding

_DO_WITHOUT = "set RDMA_TRANSPORT_TRANSPORT=tcp to do without libfabric"
# By a phrase of the complaint. The first that fits wins.
_FIXES = {
    "built without": "install libfabric's headers, and then rdma_transport again",
    "cannot be loaded": "install libfabric, or add its folder to LD_LIBRARY_PATH",
    "no EFA device": "attach an EFA interface to the instance, and load the efa driver",
    "the kernel has": "run AWS's EFA installer; in Kubernetes, request vpc.amazonaws.com/efa",
    "has no device": "correct or unset RDMA_TRANSPORT_OFI_PROVIDER",
    "not thread-safe": "install libfabric 1.19 or later",
    "between hosts": "correct or unset RDMA_TRANSPORT_OFI_PROVIDER",
    "security group": "let the security group allow all traffic to and from itself",
    "ulimit -l": "raise 'ulimit -l'",
}


def _fix_for(complaint: str) -> str:
    fixes = [fix for phrase, fix in _FIXES.items() if phrase in complaint]
    return "; or ".join([*fixes[:1], _DO_WITHOUT])


def examine(settings: Settings) -> list[Finding]:
    if not ofi.is_wanted(settings):
        return []
    try:
        ports = ofi.usable_ports(settings)
    except ConfigError as error:
        return [Finding("ofi", "problem", str(error), _fix_for(str(error)))]
    version = "{}.{}".format(*_core.libfabric_version())
    summary = "\n".join([f"libfabric {version}", *map(str, ports)])
    facts = {
        "version": version,
        "provider": ports[0].fabric,
        "devices": [it.device for it in ports],
    }
    on_cards = [port for port in ports if port.is_card]
    chooser = cards.Chooser(settings, local_ranks.from_launcher())
    return [
        Finding("ofi", "ok", summary, facts=facts),
        *_cards.check(chooser, on_cards, on_cards, settings, down={}),
        _trial.check("ofi", _fix_for),
    ]
