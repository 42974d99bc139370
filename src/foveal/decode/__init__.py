"""Inference-time methods. docs/methods.md lists them."""
