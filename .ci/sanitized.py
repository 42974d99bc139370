"""Runs pytest with the extension module from another build: sanitized.py SITE ARGUMENT..."""

import importlib.util
import sys
from pathlib import Path

import pytest

site, *arguments = sys.argv[1:]
(library,) = Path(site, "foveal").glob("_native*.so")
if b"__asan_init" not in library.read_bytes():
    sys.exit(f"{library} was built without AddressSanitizer")
spec = importlib.util.spec_from_file_location("foveal._native", library)
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
# Capturing the file descriptors would swallow the sanitiser's report.
sys.exit(pytest.main(["--capture=sys", *arguments]))
