from pydoc_data.topics import topics


def prose(characters):
    """Real text: the start of Python's language reference."""
    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))[:characters]
