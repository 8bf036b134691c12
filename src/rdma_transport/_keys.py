"""Keys that carry their own peers and step."""

import re
from dataclasses import dataclass, field
from typing import Self

from rdma_transport._errors import ConfigError, show

_TENSORFLOW_FORM = "src_device;incarnation;dst_device;name;frame:iter[;step]"
_TENSORFLOW_KEY = re.compile(
    r"(?P<channel>(?P<src>[^;]+);[0-9a-fA-F]{1,16};(?P<dst>[^;]+);(?P<name>[^;]+);-?\d+:-?\d+)"
    r"(?:;(?P<step>-?\d{1,20}))?",
    re.ASCII,
)


@dataclass(frozen=True)
class Key:
    """A key with the peers and the step that go with it."""

    name: str
    src: str | int | None = None
    dst: str | int | None = None
    step: int | None = None
    _text: str = field(default="", init=False, repr=False)
    _channel: str = field(default="", init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ConfigError(f"a key's name must be non-empty text, not {show(self.name)}")
        object.__setattr__(self, "_text", self.name)
        object.__setattr__(self, "_channel", self.name)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads one of TensorFlow's rendezvous keys. Every part of it counts in matching."""
        parts = _TENSORFLOW_KEY.fullmatch(text) if isinstance(text, str) else None
        if not parts:
            raise ConfigError(f"{text!r:.300} is not of the form {_TENSORFLOW_FORM}")
        step = None if parts["step"] is None else int(parts["step"])
        if step is not None and not -(2**63) <= step < 2**64:
            raise ConfigError(f"the step of {text!r:.300} does not fit in 64 bits")
        # TensorFlow prints its step ids as signed numbers.
        key = cls(parts["name"], parts["src"], parts["dst"], None if step is None else step % 2**64)
        object.__setattr__(key, "_text", text)
        object.__setattr__(key, "_channel", parts["channel"])
        return key

    def __str__(self) -> str:
        return self._text
