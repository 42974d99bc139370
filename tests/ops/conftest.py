import dataclasses
import os

import pytest


@pytest.fixture(autouse=True, scope="session")
def quicker_interpreter():
    """Triton's interpreter spends a quarter of its time on overflow checks that it then ignores."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        from triton.runtime.interpreter import interpreter_builder as builder

        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
