"""Asks the installed `foveal` about a PDF, on any system. cibuildwheel runs this for each wheel."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from fpdf import FPDF

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

with tempfile.TemporaryDirectory() as folder:
    document = FPDF()
    document.add_page()
    document.set_font("Helvetica")
    document.cell(text="The key to the boathouse is in locker 4172.")
    document.output(Path(folder, "note.pdf"))
    command = ["foveal", "ask", "note.pdf", "-q", "Which locker is the key in?", "--model", MODEL]
    for start in "cold", "warm":
        result = subprocess.check_output(
            [*command, "--temperature", "0", "--max-new-tokens", "30", "--json"],
            cwd=folder,
            env=os.environ | {"FOVEAL_CACHE_DIR": "cache"},
        )
        answer = json.loads(result)["answer"]
        assert "4172" in answer, f"a {start} start answered {answer!r}"
