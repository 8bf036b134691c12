"""What a check has to say."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from rdma_transport._errors import logger

Status = Literal["ok", "note", "problem"]


@dataclass(frozen=True)
class Finding:
    """A `problem` stops a job or makes it crawl. A `note` is worth knowing."""

    check: str
    status: Status
    summary: str
    fix: str = ""
    facts: dict[str, Any] = field(default_factory=dict)


@contextlib.contextmanager
def warnings_as(check: str, status: Status, fix: str = "") -> Iterator[list[Finding]]:
    """Turns the library's warnings into findings, but lets those of a stall be seen at once."""
    findings: list[Finding] = []

    def divert(record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING or " has waited " in record.getMessage():
            return True
        findings.append(Finding(check, status, record.getMessage(), fix))
        return False

    logger.addFilter(divert)
    try:
        yield findings
    finally:
        logger.removeFilter(divert)
