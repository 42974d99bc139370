"""Prints about 5,000 tokens of Python's language reference, which ships with Python."""

from pydoc_data.topics import topics

STATEMENTS = ["assert", "break", "continue", "del", "for", "global", "import", "raise", "with"]

print("\n\n".join(topics[name] for name in STATEMENTS))
