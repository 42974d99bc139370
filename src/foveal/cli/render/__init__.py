"""Markdown on a terminal, drawn as it streams.

rich's own Markdown is not used: it parses the whole text again for each piece, and drops what
looks like HTML.
"""
