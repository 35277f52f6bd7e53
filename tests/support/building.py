"""Builds the libraries that tests load and symbolize."""

import subprocess

from conftest import need_program
from harness import TARGETS


def tool(*command, **options):
    need_program(command[0])
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True, **options).stdout


def build_plugin(path, *flags):
    tool("g++", "-std=c++17", "-O2", "-g", "-shared", "-fPIC", *flags, TARGETS / "plugin.cpp", "-o", path)
    return path


def split_debug(library, debug_file):
    """Leaves the library stripped, with a debug link."""
    debug_file.parent.mkdir(parents=True, exist_ok=True)
    tool("objcopy", "--only-keep-debug", "--compress-debug-sections", library, debug_file)
    tool("objcopy", "--strip-all", f"--add-gnu-debuglink={debug_file}", library)
