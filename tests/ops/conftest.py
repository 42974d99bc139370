import dataclasses
import os

import pytest


@pytest.fixture(autouse=True, scope="session")
def quicker_interpreter():
    """Spares Triton's interpreter two kinds of work that change nothing, and most of its time."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        return
    from triton.runtime import interpreter

    # It checks for overflow, and then ignores the result.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It patches `triton.language` at every call of a device function. Once a launch is enough.
    launch, patch, patched = interpreter.GridExecutor.__call__, interpreter._patch_lang, set()

    def fresh_launch(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    interpreter.GridExecutor.__call__, interpreter._patch_lang = fresh_launch, patch_once
