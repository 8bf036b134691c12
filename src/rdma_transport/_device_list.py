"""The `verbs_device` setting: the devices to use, or those to leave out."""

import re
from dataclasses import dataclass

_ENTRY = re.compile(r"(?P<mark>\^?)=?(?P<name>\w[\w.-]*)(?:[:/](?P<port>\d{1,3}))?", re.ASCII)
_EXPECTED = "a device such as mlx5_0, a list such as mlx5_0,mlx5_1:1, or an exclusion, ^mlx5_4"


@dataclass(frozen=True)
class DeviceList:
    # Names, each with a port or with None for all its ports.
    entries: frozenset[tuple[str, int | None]]
    excludes: bool = False

    @property
    def names(self) -> set[str]:
        return {name for name, _ in self.entries}

    def allows(self, device: str, port: int) -> bool:
        return self.entries.isdisjoint([(device, port), (device, None)]) == self.excludes

    def __str__(self) -> str:
        words = sorted(f"{name}:{port}" if port else name for name, port in self.entries)
        return "^" * self.excludes + ",".join(words)


def parse_device_list(value: object) -> DeviceList:
    """Takes NCCL_IB_HCA's forms, but a name is never a prefix: mlx5_1 is not mlx5_10."""
    if isinstance(value, list | tuple | set | frozenset) and all(type(it) is str for it in value):
        value = ",".join(value)
    # An env-file keeps its quotes, and a list in a template is written with its brackets.
    text = re.sub(r"['\"\[\]]", " ", value) if isinstance(value, str) else ""
    words = re.findall(r"[^\s,;]+", re.sub(r"([\^=])\s+", r"\1", text))
    parts = [part for word in words if (part := _ENTRY.fullmatch(word))]
    if not parts or len(parts) < len(words):
        raise ValueError(_EXPECTED)
    entries = frozenset((it["name"], int(it["port"]) if it["port"] else None) for it in parts)
    excludes = bool(parts[0]["mark"])
    if not excludes and any(part["mark"] for part in parts):
        raise ValueError("a list or an exclusion, with ^ before its first name")
    if any(port is not None and not 0 < port < 256 for _, port in entries):
        raise ValueError("a list of devices whose ports are from 1 to 255")
    return DeviceList(entries, excludes)
