"""Builds this checkout, and runs the GPU suite and the GPU benchmark on it.

It uses the Python that runs it, with that Python's packages. It downloads nothing, installs only
into a temporary folder, and needs no RDMA library. Other options go to pytest.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
import tomllib

import run

# Beside those that the package declares.
FOR_THE_SUITE = ["pip", "pytest", "pytest_timeout", "packaging", "torch"]
FOR_A_GPU = ["cupy", "jax"]


def missing_modules(on_double):
    missing = [it for it in FOR_THE_SUITE if not importlib.util.find_spec(it)]
    if "packaging" in missing:
        return missing
    from packaging.requirements import Requirement

    project = tomllib.loads((run.ROOT / "pyproject.toml").read_text())
    declared = [*project["build-system"]["requires"], *project["project"]["dependencies"]]
    wanted = {Requirement(it).name for it in declared} | set(() if on_double else FOR_A_GPU)
    return missing + sorted(it for it in wanted if not importlib.util.find_spec(it))


def succeeds(title, *arguments):
    print(f"\n==== {title} ====", flush=True)
    return subprocess.run([sys.executable, "-m", *arguments], cwd=run.ROOT).returncode == 0


def install(folder):
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--check-build-dependencies"]
    quiet = ["--quiet", "--disable-pip-version-check"]
    if not succeeds("Building", "pip", "install", *offline, *quiet, "--target", folder, "."):
        sys.exit("FAILED: the build. It needs gcc and Python's headers.")
    run.prepend("PYTHONPATH", folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--double", action="store_true", help="use the test double of libcuda in place of a GPU"
    )
    options, for_pytest = parser.parse_known_args()
    if not options.double and (reason := run.why_no_gpu()):
        sys.exit(f"There is no GPU here: {reason}. --double runs on the test double instead.")
    if missing := missing_modules(options.double):
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}.")

    with tempfile.TemporaryDirectory(prefix="rdma_transport-gpu-") as folder:
        install(folder)
        if options.double:
            run.use_double()
        else:
            run.use_gpu()
        # Whatever other plug-ins this Python has stay out.
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        plugins = ["-p", "pytest_timeout", "-p", "no:cacheprovider"]
        # The double's speed means nothing, so it is held to no limit.
        extent = ["--sizes", "1M"] if options.double else ["--check"]
        passed = {
            "suite": succeeds("The suite", "pytest", *plugins, "tests/cuda", *for_pytest),
            "benchmark": succeeds(
                "The benchmark", "rdma_transport.bench", "--device=cuda", *extent
            ),
        }
    where = "on the double, not on a GPU" if options.double else "on a GPU"
    print()
    for part, outcome in passed.items():
        print(f"The {part} {'passed' if outcome else 'FAILED'} ({where}).")
    sys.exit(0 if all(passed.values()) else 1)


if __name__ == "__main__":
    main()
