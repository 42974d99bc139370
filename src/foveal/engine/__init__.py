"""From files and a question to an answer."""
