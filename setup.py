"""Builds the host runtime. It includes no torch or CUDA header, so a C++ compiler is enough."""

from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import find_namespace_packages, find_packages, setup
from setuptools.command.build_py import build_py

ParallelCompile().install()


class BuildWithStartupHook(build_py):
    """Python reads .pth files only at the top of site-packages, where no package can put one."""

    def run(self) -> None:
        super().run()
        # An editable wheel leaves out the build folder, and holds what is installed into it.
        install = self.get_finalized_command("install")
        top = install.install_lib if self.editable_mode else self.build_lib
        for name in ("pytriton_ops.pth", "_pytriton_ops_startup.py"):
            self.copy_file(f"startup/{name}", f"{top}/{name}")


kernel_folders = {
    f"pytriton_ops.kernels.{name}": f"kernels/{name.replace('.', '/')}"
    for name in find_namespace_packages("kernels")
}

setup(
    packages=[*find_packages(include=["pytriton_ops*"]), *kernel_folders],
    package_dir={"pytriton_ops": "pytriton_ops", **kernel_folders},
    package_data={"": ["*.cu", "*.cuh", "*.json", "*.pyi", "py.typed"]},
    include_package_data=False,
    cmdclass={"build_py": BuildWithStartupHook},
    ext_modules=[
        Pybind11Extension(
            "pytriton_ops._C",
            sorted(glob("csrc/*.cpp")),
            depends=sorted(glob("csrc/*.h")),
            libraries=["dl"],
            cxx_std=17,
        )
    ],
)
