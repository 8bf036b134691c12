"""Reads TensorFlow's TF_CONFIG, as Kubeflow and people write it."""

import json
import re
from typing import Any

from rdma_transport._cluster import layout as layouts
from rdma_transport._cluster.layout import Layout
from rdma_transport._errors import ConfigError
from rdma_transport._members import list_names

_SYNONYMS = {"chief": "master", "master": "chief"}


class _Object(dict[str, Any]):
    """A JSON object that remembers which fields it was given twice, with different values."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        # NaN differs from itself, but the decoder has only one.
        self.repeats = [name for name, it in pairs if it is not self[name] and it != self[name]]


def _refuse_repeats(value: object, *names: str) -> None:
    """Of these fields, or of any if none is named."""
    for name in value.repeats if isinstance(value, _Object) else []:
        if name in names or not names:
            raise ConfigError(f"TF_CONFIG has {name!r} twice, with different values")


def _decode(text: str) -> Any:
    text = text.strip().lstrip("\ufeff")
    # Files of variables, such as Docker's, keep the quotes that a shell would remove.
    if text[:2] in ("'{", '"{') and text[-1] == text[0] and '\\"' not in text:
        text = text[1:-1]
    try:
        config = json.loads(text, object_pairs_hook=_Object)
    except json.JSONDecodeError as error:
        advice = "; JSON needs double quotes, as json.dumps writes them" if '"' not in text else ""
        near = text[max(0, error.pos - 20) : error.pos + 20]
        raise ConfigError(f"TF_CONFIG is not JSON: {error}, near {near!r}{advice}") from None
    except (RecursionError, ValueError):
        raise ConfigError("TF_CONFIG is nested too deeply, or has too long a number") from None
    return _decode(config) if isinstance(config, str) and "{" in config else config


def _section(config: dict[str, Any], name: str) -> dict[str, Any]:
    for field in config:
        if field != name and field.strip().lower() == name and name not in config:
            raise ConfigError(f"TF_CONFIG has {field!r}, which must be written {name!r}")
    section = config.get(name)
    if not isinstance(section, dict | None):
        raise ConfigError(f"{name} in TF_CONFIG must be a JSON object, not {section!r:.80}")
    return section or {}


def _job_of(task: dict[str, Any], jobs: list[str]) -> str:
    written = task.get("type")
    written = written.strip() if isinstance(written, str) else written
    if not written:
        raise ConfigError(f"the task in TF_CONFIG needs a type, one of {list_names(jobs)}")
    job = layouts.check_job(written, "the task's type in TF_CONFIG")
    if job in jobs:
        return job
    for spelling in (job.lower(), _SYNONYMS.get(job.lower())):
        matches = [known for known in jobs if known.lower() == spelling]
        if len(matches) == 1:
            return matches[0]
    return job


def _name_of(task: dict[str, Any], cluster: dict[str, Any]) -> str:
    job = _job_of(task, list(cluster))
    if task.get("index") is not None:
        return f"{job}:{layouts.read_index(task['index'], 'the index of the task in TF_CONFIG')}"
    tasks = cluster.get(job)
    if isinstance(tasks, list | dict) and len(tasks) > 1:
        raise ConfigError(f"the task in TF_CONFIG needs an index: {job} has {len(tasks)} tasks")
    return f"{job}:0"


def _check_no_cluster_is_meant(config: dict[str, Any], task: dict[str, Any]) -> None:
    """Otherwise the first member would run alone, and the rest wait for it."""
    if config.get("sparseCluster"):
        raise ConfigError(
            "TF_CONFIG has a sparseCluster, which lists only some members; turn the TFJob's "
            "enableDynamicWorker off"
        )
    for field, value in config.items():
        inner = value.values() if isinstance(value, dict) else [value]
        lists_tasks = any(
            isinstance(it, list) and it and re.fullmatch(r"\S+:\d+", str(it[0])) for it in inner
        )
        if lists_tasks:
            raise ConfigError(f"TF_CONFIG has addresses under {field!r:.80}, but no 'cluster'")
    if task.get("index") not in (None, 0, "0"):
        raise ConfigError(f"TF_CONFIG names task {task['index']!r:.20}, but has no cluster")


def read(text: str) -> Layout | None:
    """None if it describes no cluster."""
    config = _decode(text) if text.strip() else {}
    if not isinstance(config, dict):
        raise ConfigError(f"TF_CONFIG must be a JSON object, not {config!r:.80}")
    jobs, task = _section(config, "cluster"), _section(config, "task")
    _refuse_repeats(config, "cluster", "task")
    _refuse_repeats(task, "type", "index")
    for listing in (jobs, *jobs.values()):
        _refuse_repeats(listing)
    cluster = {job: tasks for job, tasks in sorted(jobs.items()) if tasks}
    if not cluster:
        _check_no_cluster_is_meant(config, task)
        return None

    names = layouts.from_spec(cluster, 0, "TF_CONFIG").members.names
    if not task and len(names) > 1:
        raise ConfigError(f"TF_CONFIG needs a task, to say which of {list_names(names)} this is")
    name = _name_of(task, cluster) if task else names[0]
    if name in names:
        return layouts.from_spec(cluster, name, "TF_CONFIG")
    # An evaluator only reads checkpoints, so TensorFlow keeps it out of the cluster.
    if name.lower().startswith("evaluator:") and name.partition(":")[0] not in cluster:
        return layouts.alone(name.lower())
    raise ConfigError(f"the task in TF_CONFIG is {name}, but its cluster has {list_names(names)}")
