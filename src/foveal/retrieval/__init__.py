"""Choosing the passages of documents that bear on a question. docs/library.md says how."""
