"""Finding PyTorch's threads, wherever its library is."""

import ctypes
from pathlib import Path

import pytest
import torch

from foveal.ops import native

LIBRARY = next((Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"), None)


@pytest.fixture
def borrowed(monkeypatch, tmp_path):
    """What the kernels are handed, with PyTorch's folder seeming to be an empty one."""
    calls = []
    (tmp_path / "lib").mkdir()
    monkeypatch.setattr(native.lib, "borrow_threads", lambda *addresses: calls.append(addresses))
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "__init__.py"))
    return calls


def threads_through(address):
    count = ctypes.c_uint32()
    ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(address)(ctypes.byref(count))
    return count.value


def test_a_library_outside_the_package_as_in_conda(borrowed, set_threads):
    native._borrow_threads()
    set_threads(3)
    assert [threads_through(address) for _, address in borrowed] == [3]


@pytest.mark.skipif(LIBRARY is None, reason="this PyTorch bundles no library to rename")
def test_a_library_with_the_name_it_has_on_macos(borrowed, set_threads, monkeypatch, tmp_path):
    monkeypatch.setattr(torch._C, "__file__", str(tmp_path / "missing.so"))
    (tmp_path / "lib" / "libtorch_cpu.a").write_text("not a shared library")
    (tmp_path / "lib" / "libtorch_cpu.dylib").symlink_to(LIBRARY)
    native._borrow_threads()
    set_threads(3)
    assert [threads_through(address) for _, address in borrowed] == [3]


@pytest.mark.parametrize("library", ["missing.so", native.lib.__file__], ids=["none", "other"])
def test_no_library_with_the_functions_gives_a_warning(borrowed, monkeypatch, library):
    monkeypatch.setattr(torch._C, "__file__", library)
    with pytest.warns(UserWarning, match="will use one core"):
        native._borrow_threads()
    assert not borrowed
