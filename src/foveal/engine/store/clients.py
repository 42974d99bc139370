"""Whose cached text a prompt may start from, and how much of it.

A prompt reuses only what was read for the same client. A server's client is a hexadecimal digest
of whatever tells it apart from the others.
"""

OWNER = ""  # The commands and `Session`, whose user can open the store's files anyway.
_BLOCK_TOKENS = 16


def reusable(shared: int, client: str) -> int:
    """How many tokens to reuse of a cached text that matches a prompt only for the first `shared`.

    Several people may look like one client. If reuse ended at the first wrong token, its count or
    its speed would let one of them guess another's text a token at a time.
    """
    return shared if client == OWNER else whole_blocks(shared)


def whole_blocks(tokens: int) -> int:
    """The longest length, up to this one, that any client may reuse."""
    return tokens - tokens % _BLOCK_TOKENS
