"""Builds the extension with CMake and ninja. The metadata is in pyproject.toml."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        output = Path(self.get_ext_fullpath(extension.name)).resolve().parent
        options = [
            "-GNinja",
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={output}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        # A cache from an earlier isolated build would name tools that are gone.
        source = str(Path(__file__).resolve().parent)
        subprocess.run(
            ["cmake", "--fresh", "-S", source, "-B", self.build_temp, *options], check=True
        )
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


setup(ext_modules=[Extension("rfkern._native", sources=[])], cmdclass={"build_ext": CMakeBuild})
