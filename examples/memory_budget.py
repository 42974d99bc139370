"""SmolLM2 answers with its cache's exact rows in a file, and says what it says without a budget."""

import tempfile

import foveal
from foveal.engine.sample import reference_text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
document = foveal.Document("reference.txt", reference_text()[:20_000])

with tempfile.TemporaryDirectory(dir=".") as store:
    # The first session stores what it reads, and the second reads those files in place.
    for memory in (None, "50MB", "10MB"):
        session = foveal.Session(MODEL, document, cache=store, memory=memory)
        try:
            answer = session.ask("What does the assert statement do?", max_new_tokens=30)
            print(f"{memory}: {answer.cached_tokens} tokens cached; {answer.text!r}")
        except ValueError as refusal:
            print(f"{memory}: {refusal}")
