"""Long real text that every Python installation has."""

from pydoc_data.topics import topics


def reference_text() -> str:
    """Python's language reference, without its repeated paragraphs."""
    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))
