"""PyTorch modules that need nothing from transformers."""
