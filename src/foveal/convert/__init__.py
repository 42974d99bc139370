"""Putting other attention in pretrained models. docs/convert.md describes it."""
