"""The flags that a build with Visual Studio's clang gets."""

import json
import shlex
import shutil
import subprocess
from pathlib import Path

import cmake
import pytest

ROOT = Path(__file__).parents[2]
CLANG = shutil.which("clang")


@pytest.mark.skipif(not CLANG, reason="needs clang")
def test_kernels_get_their_instructions_and_no_multiply_is_fused(tmp_path):
    compiler = tmp_path / "clang-cl"  # The name chooses Microsoft's flags.
    compiler.symlink_to(CLANG)
    options = {
        "CMAKE_SYSTEM_NAME": "Windows",
        "CMAKE_CXX_COMPILER": compiler,
        "CMAKE_CXX_COMPILER_TARGET": "x86_64-pc-windows-msvc",
        "CMAKE_CXX_FLAGS": "/fp:precise",  # As Visual Studio adds.
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
        "FOVEAL_PYTHON": "OFF",
        "FOVEAL_WERROR": "ON",
        # Nothing can be linked without Microsoft's libraries.
        "CMAKE_TRY_COMPILE_TARGET_TYPE": "STATIC_LIBRARY",
        "CMAKE_AR": shutil.which("true"),
    }
    others = "AVXVNNI", "AVX512", "AVX512VNNI", "AMX"  # Their checks would only take time.
    options |= {f"FOVEAL_COMPILES_{name}": 1 for name in others}
    flags = [f"-D{name}={value}" for name, value in options.items()]
    configure = [Path(cmake.CMAKE_BIN_DIR, "cmake"), "-S", ROOT, "-B", tmp_path, *flags]
    subprocess.run(configure, check=True)
    commands = json.loads((tmp_path / "compile_commands.json").read_text())
    line = next(x["command"] for x in commands if "kernels_avx2" in x["output"])
    command = [word for word in shlex.split(line)[:-1] if not word.startswith(("/Fo", "/Fd"))]
    (tmp_path / "probe.cpp").write_text("float f(float a, float b, float c) { return a * b + c; }")
    subprocess.run([command[0], "/FA", *command[1:], "probe.cpp"], cwd=tmp_path, check=True)
    assembly = (tmp_path / "probe.asm").read_text()
    assert "vmulss" in assembly
    assert "vfmadd" not in assembly
