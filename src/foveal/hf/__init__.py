"""The adapter: the only code that touches the internals of transformers."""
