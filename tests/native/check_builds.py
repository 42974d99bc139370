"""Tests of what .ci/cross builds. It names this file, which pytest would not otherwise collect."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from foveal.host.weights import FORMATS
from foveal.ops.native import lib

from helpers.emulated import survey

ROOT = Path(__file__).parents[2]
ENTRIES = re.findall(r"\(\*(\w+)\)\(", (ROOT / "native" / "kernels.h").read_text())
VERSION = "import foveal.cli; sys.exit(foveal.cli.main())"


def with_module(pattern, code, kernel=""):
    """Runs `code` in a fresh process, with a module from clang's build as foveal._native."""
    (path,) = (ROOT / "build" / "clang").glob(pattern)
    load = f"""
import importlib.util, sys, foveal
spec = importlib.util.spec_from_file_location("foveal._native", {str(path)!r})
foveal._native = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(foveal._native)
"""
    command = [sys.executable, "-c", load + code, "--version"]
    environment = os.environ | {"FOVEAL_KERNEL": kernel}
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def with_faults(code, kernel=""):
    return with_module("tests/native/faulty*.so", code, kernel)


@pytest.mark.parametrize("build", ["arm-gcc", "arm-clang"])
@pytest.mark.parametrize(
    ("cpu", "kernels"),
    [
        ("max", ["i8mm", "neon", "portable"]),
        ("neoverse-n1", ["neon", "portable"]),
        ("cortex-a72", ["portable"]),
    ],
)
def test_arm_takes_the_best_kernel_that_it_has(build, cpu, kernels):
    driver = ROOT / "build" / build / "tests" / "native" / "driver"
    assert survey(["qemu-aarch64", "-cpu", cpu, driver]) == (kernels[0], kernels)


@pytest.mark.parametrize("name", lib.available_kernels())
def test_clangs_kernels_pass_the_self_test(name):
    assert f"({name} kernel)" in with_module("_native*.so", VERSION, name).stdout


@pytest.mark.parametrize(
    "code", [VERSION, "from foveal.ops.native import lib; print(lib.kernel())"], ids=["cli", "ops"]
)
def test_a_fault_in_any_entry_or_format_is_skipped_with_a_warning(code):
    result = with_faults(code)
    assert "sound" in result.stdout
    warned = re.findall(r"the (\w+) kernel failed .*`(\w+)`.* uses sound instead", result.stderr)
    assert len(ENTRIES) >= 12
    products = [f"{format}_{path}" for format in FORMATS for path in ("decode", "prefill")]
    # A rounded input is the kernel's own affair, so its fault shows in the product.
    entries = [(x, "multiply" if x == "round_rotated" else x) for x in ENTRIES]
    assert warned == entries + [(x, "multiply") for x in products]


def test_asking_for_a_faulty_kernel_is_an_error():
    error = with_faults("import foveal.ops.native", "scan").stderr.splitlines()[-1]
    assert "FovealError: FOVEAL_KERNEL: the scan kernel failed its self-test" in error
    assert error.endswith("sound, portable")


def test_only_the_kernel_asked_for_is_tested():
    result = with_faults(VERSION, "sound")
    assert "(sound kernel)" in result.stdout
    assert not result.stderr
