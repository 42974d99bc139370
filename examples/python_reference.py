"""Prints about 5,000 tokens of Python's language reference, which ships with Python."""

import argparse
from pydoc_data.topics import topics

from foveal.engine.sample import reference_text

STATEMENTS = ["assert", "break", "continue", "del", "for", "global", "import", "raise", "with"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--all", action="store_true", help="print all of it, about 90,000 tokens")
whole = parser.parse_args().all
print(reference_text() if whole else "\n\n".join(topics[name] for name in STATEMENTS))
