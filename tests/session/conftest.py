import pytest

import foveal

from helpers.sessions import WINDOW, watch_prompts


@pytest.fixture(scope="session")
def narrow_folder(save_tiny):
    return save_tiny(max_position_embeddings=WINDOW)


@pytest.fixture(scope="session")
def narrow(narrow_folder):
    """A model with a short window, and no prefix store."""
    return foveal.SharedModel(narrow_folder, weights="float32", cache=False)


@pytest.fixture
def prompts(narrow, monkeypatch):
    return watch_prompts(narrow, monkeypatch)
