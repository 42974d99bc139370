"""Trains four-block character models with ordinary depth attention, softmax₁ alone, and OASIS.

Compares their sinks, their outliers and their loss when quantised. Read the baseline's sink first:
if it has none, OASIS has none to remove.
"""

import argparse
import copy

import torch
from torch import Tensor, nn
from toy import Characters, next_token_loss, over_seeds, train

from foveal.nn import Heads, OasisStack, softmax1

DIM, HEADS, BLOCKS, BATCH, LENGTH = 64, 4, 4, 8, 64
VARIANTS = {"ordinary": {"null": False}, "softmax1": {"coupled": False}, "oasis": {}}
LATE = LENGTH // 2  # Earlier queries have so few keys that the first gets much by chance.


class Model(nn.Module):
    def __init__(self, variant: str) -> None:
        super().__init__()
        self.embed = nn.Embedding(Characters.VOCABULARY, DIM)
        heads = [Heads(DIM, HEADS) for _ in range(BLOCKS)]
        self.stack = OasisStack(heads, mlp_dim=2 * DIM, **VARIANTS[variant])
        self.head = nn.Sequential(nn.RMSNorm(DIM), nn.Linear(DIM, Characters.VOCABULARY))

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.stack(self.embed(ids))[0])


def with_start(ids: Tensor) -> Tensor:
    """Begins each text with the same token, which makes a sink easier to learn."""
    return nn.functional.pad(ids[:, 1:], (1, 0))


def late_weights(heads: Heads, x: Tensor, null: bool) -> Tensor:
    """The attention of the later queries, [heads, keys], averaged over them and the batch."""
    positions = torch.arange(LENGTH)[None]
    q, k = heads.rotate(heads.queries(x), positions), heads.rotate(heads.keys(x), positions)
    scores = (q @ k.mT * heads.scale).masked_fill(positions > positions.T, -torch.inf)
    return (softmax1(scores) if null else scores.softmax(-1))[:, :, LATE:].mean((0, 2))


def kurtosis(x: Tensor) -> Tensor:
    centred = x - x.mean()
    return centred.pow(4).mean() / centred.square().mean() ** 2


def rounded(x: Tensor, bits: int) -> Tensor:
    """Symmetric, with one scale for the tensor, so that an outlier costs every other value."""
    step = x.abs().max() / (2 ** (bits - 1) - 1)
    return (x / step).round() * step


def quantised(model: Model, bits: int) -> Model:
    """A copy that rounds the weights and inputs of every linear map in the stack."""
    model = copy.deepcopy(model)
    for module in model.stack.modules():
        if isinstance(module, nn.Linear):
            module.weight.copy_(rounded(module.weight, bits))
            module.register_forward_pre_hook(lambda _, args: rounded(args[0], bits))
    return model


@torch.no_grad()
def measure(model: Model, ids: Tensor, null: bool) -> dict[str, float]:
    losses = {f"W{bits}A{bits}": next_token_loss(quantised(model, bits), ids) for bits in (8, 4)}
    inputs, outputs, hooks = [], [], []
    for block in model.stack.blocks:
        hooks.append(block.norm.register_forward_hook(lambda _, args, y: inputs.append(y)))
        hooks.append(block.mlp_router.register_forward_hook(lambda _, args, y: outputs.append(y)))
    loss = next_token_loss(model, ids)
    for hook in hooks:
        hook.remove()
    layers = zip(model.stack.blocks, inputs, strict=True)
    weights = torch.cat([late_weights(block.attention.heads, x, null) for block, x in layers])
    figures = {
        "First token": weights[:, 0].mean(),
        "In the worst head": weights[:, 0].max(),
        "Leftover": (1 - weights.sum(1).mean()).abs(),
        "Peak": torch.stack(outputs).abs().max(),
        "Kurtosis": torch.stack([kurtosis(y) for y in outputs]).mean(),
        "Loss": loss,
    }
    return {name: value.item() for name, value in (figures | losses).items()}


def run(variant: str, text: Characters, steps: int, seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    model = Model(variant)
    train(model, lambda: next_token_loss(model, with_start(text.batch(BATCH, LENGTH))), steps)
    figures = measure(model, with_start(text.test_batch(128, LENGTH)), variant != "ordinary")
    couplings = [p for name, p in model.named_parameters() if name.endswith("coupling")]
    figures["Largest β"] = max((nn.functional.softplus(p).item() for p in couplings), default=0)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    args = parser.parse_args()

    text, even = Characters(), (1 / torch.arange(LATE + 1, LENGTH + 1)).mean()
    print(f"Even attention would give the first token {even:.3f}; a sink gets many times that.")
    for variant in args.variants:
        runs = [run(variant, text, args.steps, seed) for seed in range(args.seeds)]
        print(f"\n{variant}")
        for name in runs[0]:
            print(f"  {name:<18}{over_seeds(figures[name] for figures in runs)}", flush=True)


if __name__ == "__main__":
    main()
