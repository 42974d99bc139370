"""The from-scratch examples still run. The docs have their figures at full length."""

import math
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "arl2",
        "attention_transfer",
        "hybrid",
        "oasis",
        "orthros",
        "small_task",
        "sphere",
        "virtual_heads",
    ],
)
def test_two_steps_give_finite_figures(name, monkeypatch, capsys, set_threads):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [name, "--steps", "2", "--seeds", "1"])
    with torch.enable_grad():
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    figures = re.findall(r"(\S+) ±", capsys.readouterr().out)
    assert len(figures) > 1
    assert all(math.isfinite(float(figure)) for figure in figures)
