"""Attention over a KV index, and an audit of its promise."""

import torch

import foveal

torch.manual_seed(0)
keys, values = torch.randn(2, 1, 2, 8192, 64)  # [batch, kv heads, tokens, head_dim]
query = 4 * torch.randn(1, 2, 1, 64)

index = foveal.KVIndex(keys, values)
out, exact = foveal.attention(query, index, threshold=0.01, return_exact=True)

weights = (query @ index.keys.float().mT / 8).softmax(-1)
dense = weights @ index.values.float()
print(f"attended exactly: {exact.float().mean():.1%}")
print(f"heavy keys missed: {((weights >= 0.01) & ~exact).sum()} of {(weights >= 0.01).sum()}")
print(f"relative error: {(out - dense).norm() / dense.norm():.2%}")
