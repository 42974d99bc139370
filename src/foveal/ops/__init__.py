"""The KV index and attention over it, on plain tensors."""
