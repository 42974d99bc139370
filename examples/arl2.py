"""Denoises toy videos in which an object is hidden and then returns, with and without a memory."""

import argparse

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.nn.functional import scaled_dot_product_attention as sdpa
from toy import over_seeds, train

from foveal.nn import FrameAttention, Heads

FRAMES, TOKENS, COLOURS, DIM = 6, 8, 4, 32
SHOWN = 2  # The first frames show the object, and so does the last.
NOISE = 1.5


def videos(count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Noisy and clean [count, frames, tokens, colours + 1], and where the object is.

    The last channel marks the object, and has no noise. Its colour is what must be remembered.
    """
    where = torch.arange(TOKENS) == torch.randint(TOKENS, (count, FRAMES, 1))
    where[:, SHOWN:-1] = False
    background = 0.3 * torch.randn(count, FRAMES, TOKENS, COLOURS)
    colours = torch.where(where[..., None], torch.randn(count, 1, 1, COLOURS), background)
    noisy = colours + NOISE * torch.randn_like(colours)
    return *(torch.cat([x, where[..., None]], dim=-1) for x in (noisy, colours)), where


class Denoiser(nn.Module):
    """One attention layer and an MLP."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind, self.embed = kind, nn.Linear(COLOURS + 1, DIM)
        self.layer = FrameAttention(Heads(DIM, 2, rope=None))
        self.out = nn.Sequential(nn.Linear(DIM, 2 * DIM), nn.GELU(), nn.Linear(2 * DIM, COLOURS))

    def forward(self, noisy: Tensor, clean: Tensor) -> Tensor:
        x, clean = self.embed(noisy), self.embed(clean)
        if self.kind == "full attention":
            y = self.full_attention(x.flatten(1, 2), clean.flatten(1, 2))
        elif self.kind == "within frames":
            y = self.layer.read(x.flatten(0, 1))
        else:
            y, _ = self.layer(x, clean=clean if self.kind == "ARL²" else x)
        return self.out(x + y.view(x.shape))

    def full_attention(self, x: Tensor, clean: Tensor) -> Tensor:
        """A frame sees itself, and the clean frames before it."""
        heads, both = self.layer.heads, torch.cat([x, clean], dim=1)
        frame = torch.arange(x.shape[1]) // TOKENS
        mask = torch.cat([frame == frame[:, None], frame < frame[:, None]], dim=1)
        return heads.merge(sdpa(heads.queries(x), heads.keys(both), heads.values(both), mask))


def error_on_return(kind: str, steps: int, seed: int) -> float:
    torch.manual_seed(seed)
    test, model = videos(512), Denoiser(kind)

    def loss() -> Tensor:
        noisy, clean, where = videos(16)
        errors = (model(noisy, clean) - clean[..., :COLOURS]).square()
        return errors[where].mean() + errors[~where].mean()

    train(model, loss, steps, rate=1e-2)
    noisy, clean, where = test
    found, true = (x[:, -1, :, :COLOURS][where[:, -1]] for x in (model(noisy, clean), clean))
    return mse_loss(found, true).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    print("MSE of the object's colour when it returns")
    for kind in ("within frames", "full attention", "ARL²", "ARL², noisy writes"):
        errors = (error_on_return(kind, args.steps, seed) for seed in range(args.seeds))
        print(f"{kind:19} {over_seeds(errors)}", flush=True)


if __name__ == "__main__":
    main()
