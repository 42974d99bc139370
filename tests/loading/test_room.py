"""What cannot fit is refused before its weights or its prompt are read."""

import json
import re

import pytest

import foveal
from foveal.errors import FovealError
from foveal.host.limits import MemoryLimits
from foveal.loading import prompt_room, room

from helpers.text import prose


@pytest.fixture
def machine(monkeypatch):
    def machine(memory, swap=0):
        for module in (room, prompt_room):
            monkeypatch.setattr(
                module, "memory_limits", lambda: MemoryLimits(memory, memory + swap)
            )

    return machine


@pytest.mark.parametrize(
    ("weights", "memory", "advice"),
    [
        (
            "rot8",
            7e9,
            r"7\.8 GB .* 7\.0 GB here; --weights int4 \(about 5\.6 GB\) or the model granite3",
        ),
        ("rot8", 2.1e9, "; the model granite3.1-1b would fit"),
        ("float32", 8e9, r"; --weights rot8 \(about 7\.8 GB\) or the model granite3.1-1b would"),
        ("int4", 0.5e9, "; find more memory"),
    ],
)
def test_a_refusal_names_what_would_fit(machine, weights, memory, advice):
    machine(memory)
    with pytest.raises(FovealError, match=advice):
        room.check_first_run("m", 7 * 10**9, weights, may_stay_mapped=False)


def test_what_might_fit_gets_only_a_warning(machine):
    machine(7e9, swap=1e9)
    with pytest.warns(UserWarning, match="would fit"):
        room.check_first_run("m", 7 * 10**9, "rot8", may_stay_mapped=False)
    with pytest.warns(UserWarning, match="would fit"):
        room.check_first_run("m", 7 * 10**9, "float32", may_stay_mapped=True)


def test_a_models_size_is_counted_from_its_configuration(machine, source):
    config = json.loads((source / "config.json").read_text())
    config["vocab_size"] = 10**10 // config["hidden_size"]
    (source / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    machine(6e8)
    with pytest.raises(FovealError, match=r"^loading \S+ in rot8 takes about 10\.8 GB"):
        foveal.load(source)


def test_a_prompt_whose_cache_cannot_fit(machine, small_folder, monkeypatch):
    def ask(**options):
        session = foveal.Session(small_folder, [foveal.Document("a", prose(9000))], **options)
        return session.ask("Why?", max_new_tokens=1)

    ask(cache=False)  # Prepares the model.
    monkeypatch.setattr(prompt_room, "_OVERHEAD", 0)
    monkeypatch.setattr(prompt_room, "_SHORT_PROMPT", 1)
    machine(700_000)
    with pytest.raises(FovealError, match=r"cache \(.*\) exceed the 0\.7 MB .* --memory"):
        ask()
    machine(700_000, swap=10**9)
    with pytest.warns(UserWarning, match=re.escape("--passages")):
        assert ask().new_tokens == 1
