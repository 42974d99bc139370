"""Masked diffusion decoding: each pass predicts every mask of a block, and commits some."""
