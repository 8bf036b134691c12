"""`python -m rdma_transport.ps`."""

import argparse
import inspect
import json
import logging
import os
import pkgutil
import runpy
import signal
import sys
import tempfile
from pathlib import Path

import rdma_transport as rt
from rdma_transport.ps._membership import MODES
from rdma_transport.ps._optimizers import SGD, Adagrad, Adam, AdamW, Optimizer, check_optimizer
from rdma_transport.ps._server import Server

_DESCRIPTION = """Runs a parameter server. With TF_CONFIG, the cluster is described already. Under
torchrun, mpirun or srun, give --servers and --workers: the first ranks are the servers. A rank that
is a worker runs SCRIPT, in which rt.init() returns its endpoint."""
_BUILT_IN = {"sgd": SGD, "adam": Adam, "adamw": AdamW, "adagrad": Adagrad}
_OF_OPTIMIZER = ("lr", "momentum", "nesterov", "betas", "eps", "weight_decay", "groups")
_OF_SERVER = (
    *("mode", "staleness", "min_workers", "grace", "clip_norm", "listen"),
    *("checkpoint_dir", "checkpoint_every", "checkpoint_keep"),
)


def _groups(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError as error:
        example = '{"*.bias": {"weight_decay": 0}}'
        raise argparse.ArgumentTypeError(f"it must be JSON, such as {example}: {error}") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m rdma_transport.ps", description=_DESCRIPTION, allow_abbrev=False
    )
    add = parser.add_argument
    add("--servers", type=int, metavar="N", help="how many ranks are servers")
    add("--workers", type=int, metavar="N", help="how many ranks are workers")
    add(
        "--optimizer",
        default="sgd",
        metavar="NAME",
        help="sgd (the default), adam, adamw, adagrad, or MODULE:NAME of one or of its maker",
    )
    add("--lr", type=float, help="the learning rate (default: 0.001, and 0.01 for adagrad)")
    add("--momentum", type=float, help="for sgd (default: 0)")
    add("--nesterov", action="store_const", const=True, help="for sgd with a momentum")
    add("--betas", type=float, nargs=2, metavar="BETA", help="for adam(w) (default: 0.9 0.999)")
    add("--eps", type=float, help="for adam(w) and adagrad (default: 1e-8, and 1e-10)")
    add("--weight-decay", type=float, metavar="DECAY", help="(default: 0, and 0.01 for adamw)")
    add("--groups", type=_groups, metavar="JSON", help="options by patterns of parameters' names")
    add("--clip-norm", type=float, metavar="NORM", help="clip the mean gradient to this norm")
    add("--mode", type=str.lower, choices=MODES, help="(default: sync)")
    add("--staleness", type=int, metavar="STEPS", help="for bounded: how far a worker may lead")
    add("--min-workers", type=int, metavar="N", help="go on with this many (default: all)")
    add("--grace", type=float, metavar="SECONDS", help="the wait for the others (default: 10)")
    add("--checkpoint-dir", metavar="FOLDER", help="save here, and resume from here")
    add("--checkpoint-every", type=int, metavar="STEPS", help="(default: 1000)")
    add("--checkpoint-keep", type=int, metavar="N", help="(default: 2)")
    add("--address-file", type=Path, metavar="FILE", help="admit workers by the address put here")
    add("--listen", metavar="HOST:PORT", help="admit workers there; 0 is any port")
    add("script", nargs="?", metavar="SCRIPT", help="the workers' Python program")
    add("arguments", nargs=argparse.REMAINDER, metavar="...", help="its arguments")
    return parser


def _make_optimizer(options: argparse.Namespace) -> Optimizer:
    name = options.optimizer
    given = {it: getattr(options, it) for it in _OF_OPTIMIZER}
    given = {key: value for key, value in given.items() if value is not None}
    if name.lower() in _BUILT_IN:
        kind = _BUILT_IN[name.lower()]
        if extra := sorted(set(given).difference(inspect.signature(kind).parameters)):
            raise rt.ConfigError(f"--{extra[0]} does not apply to {name}")
        made: Optimizer = kind(**given)
        return made
    if ":" not in name:
        raise rt.ConfigError(f"--optimizer is {', '.join(_BUILT_IN)} or MODULE:NAME, not {name!r}")
    # As under `python -m`, also when this runs as `rdma-transport ps`.
    sys.path.append(os.getcwd())
    try:
        found = pkgutil.resolve_name(name)
        made = found if isinstance(found, Optimizer) and not given else found(**given)
        check_optimizer(made)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise rt.ConfigError(f"--optimizer {name}: {error}") from None
    return made


def _join(options: argparse.Namespace) -> rt.Endpoint:
    if options.servers is not None:
        workers = {"worker": options.workers} if options.workers else {}
        return rt.init(jobs={"ps": options.servers, **workers})
    endpoint = rt.init()
    if not any(name.startswith("ps:") for name in endpoint.members):
        raise rt.ConfigError(
            "the cluster has no servers; set TF_CONFIG, or --servers and --workers"
        )
    return endpoint


def _serve(endpoint: rt.Endpoint, optimizer: Optimizer, options: argparse.Namespace) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("rdma_transport.ps").setLevel(logging.INFO)
    given = {it: getattr(options, it) for it in _OF_SERVER if getattr(options, it) is not None}
    server = Server(endpoint, optimizer, **{"listen": bool(options.address_file), **given})
    if options.address_file and endpoint.name == "ps:0":
        _write_privately(options.address_file, f"{server.address}\n")
    server.serve()


def _write_privately(path: Path, text: str) -> None:
    """Only its owner can read the file, and nobody finds it half written."""
    try:
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            file.write(text)
        os.replace(file.name, path)
    except OSError as error:
        raise rt.ConfigError(f"--address-file {path} cannot be written: {error}") from None


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    if (options.servers is None) != (options.workers is None):
        parser.error("--servers and --workers go together")
    if options.script and not os.path.isfile(options.script):
        parser.error(f"there is no script {options.script}")
    try:
        optimizer = _make_optimizer(options)
        endpoint = _join(options)
        if endpoint.name.startswith("ps:"):
            _serve(endpoint, optimizer, options)
            return 0
        if not options.script:
            raise rt.ConfigError(f"this process is {endpoint.name}; give a script for it to run")
    except rt.TransportError as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 2 if isinstance(error, rt.ConfigError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    sys.argv = [options.script, *options.arguments]
    sys.path.insert(0, str(Path(options.script).resolve().parent))
    runpy.run_path(options.script, run_name="__main__")
    return 0
