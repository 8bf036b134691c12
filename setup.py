"""Builds the C core and the parameter server's C with their bindings, and the exit status."""

import os
import sys
import tempfile
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

# A transport whose library is loaded at run time: its package of headers, and a test for them.
OPTIONAL = {
    "verbs": ("libibverbs-dev 35", "#include <infiniband/verbs.h>\nenum ibv_fork_status recent;\n"),
    "ofi": ("libfabric-dev 1.17", "#include <rdma/fabric.h>\nstruct fid_nic recent;\n"),
}
TRANSPORTS = Path("csrc/transport")
CFLAGS = os.environ.get("CFLAGS", "")
OPTIMIZATION = [] if any(flag.startswith("-O") for flag in CFLAGS.split()) else ["-O3"]
# A fused multiply-add would round differently on the processors that have one.
REDUCTIONS = ["-fopenmp-simd", "-fno-trapping-math", "-ffp-contract=off"]
# A small message passes through a hundred short functions, in many files.
WHOLE_PROGRAM = ["-flto=auto", "-fno-plt", "-fno-strict-aliasing"]


def files(folder: str | Path, pattern: str) -> list[str]:
    return sorted(map(str, Path(folder).rglob(pattern)))


class BuildWithWhatIsPresent(build_ext):
    def can_build(self, source: str, flags: list[str]) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe.c")
            probe.write_text(source)
            try:
                objects = self.compiler.compile([str(probe)], folder, extra_postargs=flags)
                self.compiler.link_shared_object(objects, "probe.so", folder, extra_postargs=flags)
            except (CompileError, LinkError):
                return False
        return True

    def optimize_whole(self, extension: Extension) -> None:
        """Not every linker can, and whoever gives a level in CFLAGS has chosen already."""
        if OPTIMIZATION and self.can_build("int probe(void) { return 0; }\n", WHOLE_PROGRAM):
            extension.extra_compile_args = [*extension.extra_compile_args, *WHOLE_PROGRAM]
            extension.extra_link_args = [*extension.extra_link_args, *WHOLE_PROGRAM]

    def record_choices(self, extension: Extension) -> str:
        """A file that changes with them, so that installing the header later makes a new build."""
        record = Path(self.build_temp, f"{extension.name}.choices")
        choices = "\n".join([*extension.sources, *extension.extra_compile_args, CFLAGS])
        if not record.exists() or record.read_text() != choices:
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(choices)
        return str(record)

    def sources_of(self, transport: str) -> list[str]:
        package, probe = OPTIONAL[transport]
        absent = str(TRANSPORTS / transport / "absent.c")
        if self.can_build(probe, []):
            return [source for source in files(TRANSPORTS / transport, "*.c") if source != absent]
        self.warn(f"{package} or later is not installed: building without {transport}")
        return [absent]

    def build_extension(self, extension: Extension) -> None:
        optional = []
        if extension.name == core.name:
            optional = [source for transport in OPTIONAL for source in self.sources_of(transport)]
            self.optimize_whole(extension)
        # Here, and not for every command, since an sdist or the metadata has no use for it.
        [translated] = cythonize([extension], build_dir=os.path.join("build", "cython"))
        extension.sources = sorted({*translated.sources, *optional})
        extension.depends = [*extension.depends, self.record_choices(extension)]
        super().build_extension(extension)


if sys.platform != "linux":
    sys.exit("rdma_transport runs on Linux only")

core = Extension(
    "rdma_transport._core",
    sources=[
        "src/rdma_transport/_core.pyx",
        *(source for source in files("csrc", "*.c") if Path(source).parent.name not in OPTIONAL),
    ],
    depends=files("csrc", "*.h"),
    include_dirs=["csrc", "csrc/include", numpy.get_include()],
    define_macros=[("_GNU_SOURCE", "1"), ("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")],
    extra_compile_args=[
        "-std=gnu11",
        *OPTIMIZATION,
        *REDUCTIONS,
        "-fvisibility=hidden",
        "-pthread",
    ],
    extra_link_args=["-pthread"],
    libraries=["dl", "m"],
)

PS = "src/rdma_transport/ps"
parameter_server = Extension(
    "rdma_transport.ps._native",
    sources=[f"{PS}/_native.pyx", *files(f"{PS}/native", "*.c")],
    depends=[*files(f"{PS}/native", "*.h"), *files("csrc/include", "*.h")],
    include_dirs=[f"{PS}/native", "csrc/include", numpy.get_include()],
    define_macros=core.define_macros,
    extra_compile_args=[*core.extra_compile_args, "-fno-math-errno"],
    extra_link_args=["-pthread"],
    libraries=["m"],
)

exit_status = Extension("rdma_transport._exit_status", ["src/rdma_transport/_exit_status.c"])

setup(
    ext_modules=[core, parameter_server, exit_status],
    cmdclass={"build_ext": BuildWithWhatIsPresent},
)
