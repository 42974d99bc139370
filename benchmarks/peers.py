"""Other engines as contestants. They are built or installed apart, and named by their paths.

Each runs behind a driver, which keeps the first KEPT tokens of its cache and then obeys:

    prefill KEPT TOKEN...      answers with its seconds and the likeliest next token
    decode KEPT TOKEN COUNT    answers with the seconds for a token and the COUNT greedy tokens
"""

import subprocess
from collections.abc import Sequence
from pathlib import Path

from drivers import Driver, compiled

from foveal.tools.harness import Decoding

IK, LLAMA_CPP, OPENVINO = "ik_llama.cpp", "llama.cpp", "OpenVINO"
# Foveal asks for huge pages. This makes glibc's malloc do so for a peer.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


class PeerRunner(Driver):
    """settings: such as "flash=1,keys=q8_0". All go to the driver but `huge=0`, for small pages."""

    def __init__(self, command: Sequence[object], settings: str, is_incremental: bool) -> None:
        words = settings.split(",")
        passed = [word for word in words if word not in ("", "huge=0")]
        super().__init__([*command, *passed], None if "huge=0" in words else _HUGE_PAGES)
        self.is_incremental = is_incremental
        self.forget()

    def forget(self) -> None:
        self._length, self._seconds = 0, 0.0

    def prefill(self, ids: Sequence[int]) -> float:
        if not self.is_incremental:
            self.forget()
        self._seconds += self.ask("prefill", self._length, *ids[self._length :])[0]
        self._length = len(ids)
        return self._seconds

    def decode(self, token: int, count: int) -> Decoding:
        return Decoding(self.ask("decode", self._length, token, count)[0])

    def continuation(self, ids: Sequence[int], count: int) -> list[int]:
        self.forget()
        first = int(self.ask("prefill", 0, *ids)[1])
        return [first, *map(int, self.ask("decode", len(ids), first, count - 1)[1:])]


def llama_cpp_runner(
    peer: str, source: Path, file: Path | str, tokens: int, threads: int, settings: str
) -> PeerRunner:
    """source: a checkout of `peer`, with its shared library somewhere under `build`."""
    source = source.resolve()
    found = [*source.glob("build/**/libllama.so"), *source.glob("build/**/libllama.dylib")]
    if not found:
        raise SystemExit(f"{source / 'build'} has no shared libllama")
    program = compiled(
        "llama_cpp_driver.cpp",
        f"-DBUILT={found[0].stat().st_mtime_ns}",  # A new build may have new headers.
        "-DIK" if peer == IK else "-Wno-deprecated-declarations",
        *(f"-I{source / folder}" for folder in ("include", "ggml/include")),
        found[0],
        f"-Wl,-rpath,{found[0].parent}",
    )
    return PeerRunner([program, file, tokens, threads], settings, is_incremental=True)


def openvino_runner(
    environment: Path, folder: Path, steps: int, threads: int, settings: str
) -> PeerRunner:
    """steps: the most tokens that are decoded after one prefill."""
    driver = Path(__file__).with_name("openvino_driver.py")
    command = [environment / "bin" / "python", driver, folder, steps, threads]
    return PeerRunner(command, settings, is_incremental=False)


def openvino_folder(environment: Path, model: str, folder: Path) -> Path:
    """The model with OpenVINO's int8 weights, which is written to `folder` on first use."""
    path = folder / f"{Path(model).name}-openvino-int8"
    if not path.exists():
        unfinished = path.with_name(f"{path.name}.part")
        flags = ["--task", "text-generation-with-past", "--weight-format", "int8"]
        export = [environment / "bin" / "optimum-cli", "export", "openvino", "--model", model]
        subprocess.run([*export, *flags, unfinished], check=True)
        unfinished.rename(path)
    return path
