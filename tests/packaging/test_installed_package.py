"""The package as users get it: built from a clean tree, and run with only what it declares.

Nothing is downloaded. Builds use this environment's tools, and are not optimized, to save time.
There are three: two in one unpacked sdist, which share what they can, and one from a git URL.
"""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from support import free_ports

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

CHECKOUT = Path(__file__).resolve().parents[2]
ASK_FOR = """
import sys, rdma_transport as rt
try:
    rt.Endpoint(transport=sys.argv[1], ofi_provider="tcp").close()
except rt.ConfigError as error:
    print(error)
"""


def run(*command, folder, **variables):
    environment = {**os.environ, "CFLAGS": "-O0 -g0 -pipe", **variables}
    environment.pop("PYTHONPATH", None)
    outcome = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    return outcome.stdout


def build(kind, tree, into, **variables):
    command = [sys.executable, "-m", "build", "--no-isolation", kind, "--outdir", into]
    run(*command, folder=tree, **variables)
    [built] = into.iterdir()
    return built


def readme_block(language, containing):
    blocks = re.findall(rf"```{language}\n(.*?)```", (CHECKOUT / "README.md").read_text(), re.S)
    return next(block for block in blocks if containing in block)


class Installation:
    """A new environment with the package, and links to the dependencies that it declares.

    `install` is lines of shell that are run in `clone`, with the environment activated.
    """

    def __init__(self, install, folder, clone=None):
        venv.create(folder, symlinks=True)
        self.folder = folder
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
        # A pip that downloads nothing.
        options = f"--no-index --no-deps --no-cache-dir --target {self.packages}"
        building = "--no-build-isolation --check-build-dependencies"
        pip = folder / "bin" / "pip"
        pip.write_text(f'#!/bin/sh\nexec {sys.executable} -m pip "$@" {options} {building}\n')
        pip.chmod(0o755)
        for line in install.splitlines():
            self.printed = self.shell(line, clone or folder)
            [self.distribution] = importlib.metadata.distributions(
                name="rdma_transport", path=[str(self.packages)]
            )
            self._link_dependencies(self.distribution)

    def shell(self, lines, folder):
        return run("sh", "-ec", f". {self.folder}/bin/activate\n{lines}", folder=folder)

    def _link_dependencies(self, distribution):
        for requirement in map(Requirement, distribution.requires or []):
            if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
                continue
            dependency = importlib.metadata.distribution(requirement.name)
            for name in {file.parts[0] for file in dependency.files} - {"..", "__pycache__"}:
                if not (self.packages / name).exists():
                    (self.packages / name).symlink_to(dependency.locate_file(name))
            self._link_dependencies(dependency)

    def python(self, *arguments):
        """With no compiler on the PATH."""
        return run("python", *arguments, folder=self.folder, PATH=str(self.folder / "bin"))

    def benchmark(self):
        command = ["-m", "rdma_transport.bench", "--sizes", "64KiB", "--json", "-"]
        return json.loads(self.python(*command))


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    """A repository of what git would take from the checkout as it is now."""
    tree = tmp_path_factory.mktemp("tree")
    listing = run("git", "ls-files", "-z", "-co", "--exclude-standard", folder=CHECKOUT)
    for name in filter(None, listing.split("\0")):
        if (CHECKOUT / name).is_file():
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, tree / name, follow_symlinks=False)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--message", "All", "--no-gpg-sign"]):
        run(*git, *step, folder=tree)
    return tree


@pytest.fixture(scope="module")
def sdist(tree, tmp_path_factory):
    """Unpacked, as pip has it when it builds."""
    folder = tmp_path_factory.mktemp("sdist")
    run("tar", "--extract", "--file", build("--sdist", tree, folder / "dist"), folder=folder)
    [unpacked] = folder.glob("rdma_transport-*")
    return unpacked


@pytest.fixture(scope="module")
def without_verbs(sdist, tmp_path_factory):
    """A wheel built where any use of RDMA's headers fails, as without the -dev packages."""
    folder = tmp_path_factory.mktemp("without_verbs")
    for header in (folder / "infiniband/verbs.h", folder / "rdma/fabric.h"):
        header.parent.mkdir()
        header.write_text("#error not installed\n")
    wheel = build("--wheel", sdist, folder / "dist", CPATH=str(folder))
    return Installation(f"pip install {wheel}", folder / "venv")


@pytest.fixture(scope="module")
def by_the_readme(sdist, without_verbs, tmp_path_factory):
    """As a user does who installs the header after a first build in the same tree."""
    lines = re.sub(r"(?m)^sudo .*\n", "", readme_block("sh", "pip install"))
    return Installation(lines, tmp_path_factory.mktemp("readme"), sdist)


@pytest.fixture(scope="module", params=["sdist", "git"])
def installed(request, tree, tmp_path_factory):
    if request.param == "sdist":
        return request.getfixturevalue("by_the_readme")
    return Installation(f"pip install git+{tree.as_uri()}", tmp_path_factory.mktemp("git"))


def test_the_readmes_lines_install_it_and_run_the_doctor(by_the_readme):
    assert "launcher" in by_the_readme.printed


@pytest.mark.parametrize(("size", "link"), [(1, "shm"), (2, "shm"), (2, "tcp")])
def test_the_readmes_example_runs_in_the_clone(by_the_readme, tree, tmp_path, size, link):
    report = """
if me.rank == me.size - 1:
    print(weights.shape, weights.dtype, (weights == 1).all(), rt.__file__)
    print(me.stats()["peers"]["worker:0"]["transport"])
"""
    (tmp_path / "example.py").write_text(readme_block("python", "") + report)
    python = f"python - < {tmp_path}/example.py"
    as_a_launcher_does = f"""
        export MASTER_ADDR=127.0.0.1 MASTER_PORT={free_ports(1)[0]} WORLD_SIZE=2
        {"export RDMA_TRANSPORT_TRANSPORT=tcp" if link == "tcp" else ""}
        RANK=0 {python} &
        RANK=1 {python}
        wait $!
    """
    printed = by_the_readme.shell(python if size == 1 else as_a_launcher_does, tree)
    package = by_the_readme.packages / "rdma_transport" / "__init__.py"
    assert printed.splitlines() == [f"(4096, 4096) float32 True {package}", link]


def test_the_sdist_has_the_changelog(sdist):
    assert (sdist / "CHANGELOG.md").is_file()


def test_it_runs_the_benchmark_outside_the_checkout(installed):
    core = installed.python("-c", "import rdma_transport._core as core; print(core.__file__)")
    assert Path(core.strip()).is_relative_to(installed.packages)
    results = installed.benchmark()["results"]
    for link in ("shm", "tcp"):
        assert [it["workload"] for it in results[link]] == ["latency", "stream"]


@pytest.mark.parametrize("transport", ["verbs", "ofi"])
def test_it_has_the_transports_on_cards(installed, transport):
    assert "built without" not in installed.python("-c", ASK_FOR, transport)


def test_it_neither_links_nor_bundles_their_libraries(installed):
    [core] = installed.packages.glob("rdma_transport/_core.*.so")
    needed = re.findall(r"\(NEEDED\).*\[(.+)\]", run("readelf", "-d", core, folder=CHECKOUT))
    assert any(name.startswith("libc.") for name in needed)
    shipped = [file.name for file in installed.distribution.files]
    assert not [name for name in needed + shipped if name.startswith(("libfabric", "libibverbs"))]


def test_it_ships_every_module_and_its_types(installed, tree):
    def files(folder):
        return {path.relative_to(folder) for path in folder.glob("rdma_transport/**/*")}

    wanted = {path for path in files(tree / "src") if path.suffix in (".py", ".pyi", ".typed")}
    assert {Path("rdma_transport/py.typed"), Path("rdma_transport/_core.pyi")} <= wanted
    assert wanted <= files(installed.packages)


def test_it_ships_the_source_of_the_tensorflow_plugin(installed, tree):
    folder = Path("rdma_transport/tensorflow/plugin")
    wanted, shipped = (
        {it.name: it.read_bytes() for it in (root / folder).iterdir()}
        for root in (tree / "src", installed.packages)
    )
    assert {"plugin.cc", "rdma_transport.h", "rdma_transport_table.h"} <= set(wanted)
    assert shipped == wanted


def test_it_installs_nothing_else_but_its_command_and_torchs_entry_point(installed):
    names = {file.parts[0] for file in installed.distribution.files} - {"..", "__pycache__"}
    ours = {"rdma_transport", "_rdma_transport_torch.py"}
    assert {it for it in names if not it.endswith(".dist-info")} == ours
    version = installed.python(installed.packages / "bin" / "rdma-transport", "--version")
    assert version.strip() == installed.distribution.version


def test_without_the_header_it_has_shm_and_tcp(without_verbs):
    report = without_verbs.benchmark()
    assert list(report["results"]) == ["shm", "tcp"]
    assert "libibverbs-dev" in report["left_out"]["verbs"]
    assert "libfabric-dev" in report["left_out"]["ofi"]


def test_without_the_header_asking_for_verbs_says_what_to_install(without_verbs):
    message = without_verbs.python("-c", ASK_FOR, "verbs")
    assert "built without verbs" in message
    assert "apt-get install libibverbs-dev ibverbs-providers" in message
    assert "pip install --force-reinstall" in message


def test_without_the_header_asking_for_ofi_says_what_to_install(without_verbs):
    message = without_verbs.python("-c", ASK_FOR, "ofi")
    assert "built without ofi; run 'apt-get install libfabric-dev'" in message
