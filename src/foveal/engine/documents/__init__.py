"""Reading the user's documents. docs/documents.md gives the rules."""

from foveal.engine.documents.sources import STDIN, Document, Source, read_documents
from foveal.engine.documents.text import check_text

__all__ = ["STDIN", "Document", "Source", "check_text", "read_documents"]
