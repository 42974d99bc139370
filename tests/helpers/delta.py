"""The delta rule's parts, written as their equations for one row and one head."""

import torch


def delta_step(state, k, v, log_decay, beta, erase=True):
    keep = torch.eye(len(k), dtype=k.dtype) - erase * beta * torch.outer(k, k)
    return log_decay.exp() * keep @ state + beta * torch.outer(k, v)


def gates_of(gates, x):
    """log a and β, each [tokens, heads]."""
    decay, write = gates.project(x).chunk(2, dim=-1)
    return -decay.exp().log1p(), write.sigmoid()


def convolved(convolution, x):
    """For x [heads, tokens, head_dim], by PyTorch's own convolution."""
    x = torch.nn.functional.pad(x, (0, 0, convolution.size - 1, 0)) - convolution.centre
    taps = convolution.taps.flatten(1).T[:, None]
    y = torch.nn.functional.conv1d(x.mT.flatten(0, 1), taps, groups=len(taps))
    return y.unflatten(0, (len(x), -1)).mT


def unit(x):
    return x / x.norm(dim=-1, keepdim=True)
