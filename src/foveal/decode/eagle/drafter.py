"""The drafter's layer and its file, and the `Proposer` that drafts with it."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from foveal.errors import FovealError
from foveal.formats import DRAFTER, DRAFTER_FILE
from foveal.models.base import Floats
from foveal.nn.heads import Heads
from foveal.ops import tensorfile

# How many of the prompt's last tokens the drafter sees. The target runs them again to supply their
# hidden states, which a cache does not keep.
_LEAD_TOKENS = 64

Pair = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Sizes:
    """The sizes of the target, the model to draft for. The field names are part of the format."""

    dim: int
    layers: int
    vocabulary: int

    @classmethod
    def of(cls, config: Any) -> "Sizes":
        config = config.get_text_config(decoder=True)
        return cls(config.hidden_size, config.num_hidden_layers, config.vocab_size)

    @property
    def taps(self) -> tuple[int, int, int]:
        """The three layers of the target whose inputs the drafter reads."""
        return min(2, self.layers - 1), self.layers // 2, max(self.layers - 3, 0)


@dataclass(frozen=True)
class Step:
    """The results of one drafting step."""

    hidden: Tensor  # [batch, tokens, dim]: what the next step reads.
    normed: Tensor  # What the head reads.
    own: Pair  # This step's keys and values.
    weights: Tensor  # [batch, heads, tokens, context + the steps after the first]


class Drafter(nn.Module):
    """`train_drafter` makes one, and `load` opens one. It drafts only the tokens in `words`."""

    words: Tensor
    head: Tensor

    def __init__(
        self, sizes: Sizes, words: int, context: int, fc_norm: bool, norm_output: bool
    ) -> None:
        super().__init__()
        self.sizes, self.context = sizes, context
        self.fc_norm, self.norm_output = fc_norm, norm_output
        dim = sizes.dim
        self.state_norms = nn.ModuleList(_norm(dim) if fc_norm else nn.Identity() for _ in range(3))
        self.fuse = nn.Linear(3 * dim, dim, bias=False)
        self.token_norm, self.hidden_norm, self.mlp_norm, self.norm = (_norm(dim) for _ in range(4))
        self.heads = Heads(2 * dim, max(dim // 128, 1), head_dim=64)
        self.heads.o_proj = nn.Linear(self.heads.num_heads * 64, dim, bias=False)
        self.up = nn.Linear(dim, 4 * dim, bias=False)
        self.down = nn.Linear(2 * dim, dim, bias=False)
        self.register_buffer("words", torch.zeros(words, dtype=torch.long))
        self.register_buffer("head", torch.zeros(words, dim))

    def save(self, folder: str | os.PathLike[str]) -> None:
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise FovealError(f"cannot make {folder}: {error.strerror}") from error
        options = {name: getattr(self, name) for name in ("context", "fc_norm", "norm_output")}
        fields = {"target": asdict(self.sizes), "options": {"words": len(self.words), **options}}
        tensorfile.write(
            Path(folder, DRAFTER_FILE), DRAFTER, fields, self.state_dict(), durable=True
        )

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Drafter":
        with (
            tensorfile.read(Path(folder, DRAFTER_FILE), DRAFTER) as file,
            torch.random.fork_rng(()),
        ):
            drafter = cls(Sizes(**file.fields["target"]), **file.fields["options"])
            drafter.load_state_dict(dict(file))
        return drafter.requires_grad_(False)

    def check_target(self, sizes: Sizes) -> None:
        """Raises unless the sizes match. Other weights are safe, and only reject more drafts."""
        for name, ours in asdict(self.sizes).items():
            if (theirs := getattr(sizes, name)) != ours:
                raise FovealError(f"the drafter is for a model with {name} {ours}, not {theirs}")

    def start(self, states: Tensor) -> Tensor:
        """Fuses the target's states [batch, tokens, 3, dim] into the first step's input."""
        parts = zip(self.state_norms, states.float().unbind(2), strict=True)
        fused: Tensor = self.fuse(torch.cat([norm(state) for norm, state in parts], dim=-1))
        return fused

    def step(
        self, hidden: Tensor, tokens: Tensor, context: Pair | None, chain: Sequence[Pair] | None
    ) -> Step:
        """Drafts one token further from each of the context's last n positions.

        `hidden` and the embeddings `tokens` are [batch, n, dim]. In the first step, `chain` is None
        and the n positions extend `context`. In later steps, `chain` has the keys and values of the
        steps after the first, and each position attends only to its own.
        """
        heads, count = self.heads, hidden.shape[1]
        x = torch.cat([self.token_norm(tokens.float()), self.hidden_norm(hidden)], dim=-1)
        total = (0 if context is None else context[0].shape[2]) + (count if chain is None else 0)
        columns = torch.arange(total, device=x.device)
        positions = columns[None, -count:] + (0 if chain is None else len(chain) + 1)
        q = heads.rotate(heads.queries(x), positions) * heads.scale
        own = heads.rotate(heads.keys(x), positions), heads.values(x)
        k, v = join(context, own) if chain is None or context is None else context
        drafted = [] if chain is None else [*chain, own]
        scores = (q @ k.mT).masked_fill(columns > columns[-count:, None], -torch.inf)
        diagonals = [(q * key).sum(-1, keepdim=True) for key, _ in drafted]
        weights = torch.cat([scores, *diagonals], dim=-1).softmax(-1)
        y = weights[..., :total] @ v
        for place, (_, value) in enumerate(drafted, total):
            y = y + weights[..., place, None] * value
        hidden = hidden + heads.merge(y)
        gate, up = self.up(self.mlp_norm(hidden)).chunk(2, dim=-1)
        hidden = hidden + self.down(silu(gate) * up)
        normed = self.norm(hidden)
        return Step(normed if self.norm_output else hidden, normed, own, weights)

    def unroll(self, states: Tensor, tokens: Tensor) -> Iterator[Step]:
        """Drafts from every position at once, fed the true tokens: EAGLE-3's train-time test.

        `states` is [batch, n, 3, dim]. `tokens` are embeddings [batch, n + depth - 1, dim],
        starting one token after the first state.
        """
        count = states.shape[1]
        step = self.step(self.start(states), tokens[:, :count], None, None)
        yield step
        context = step.own
        chain: list[Pair] = []
        for depth in range(1, tokens.shape[1] - count + 1):
            step = self.step(step.hidden, tokens[:, depth : depth + count], context, chain)
            chain = [*chain, step.own]
            yield step

    def logits(self, normed: Tensor) -> Tensor:
        """The logits of the tokens in `words`."""
        return linear(normed, self.head)


def join(context: Pair | None, new: Pair) -> Pair:
    if context is None:
        return new
    return torch.cat([context[0], new[0]], dim=2), torch.cat([context[1], new[1]], dim=2)


def _norm(dim: int) -> nn.Module:
    return nn.RMSNorm(dim, eps=1e-6)


class EagleProposer:
    """The `Proposer` for one answer. `embed` looks token ids up in the target model's table."""

    def __init__(self, drafter: Drafter, embed: Callable[[Tensor], Tensor]) -> None:
        self._drafter, self._embed = drafter, embed
        self.layers: Sequence[int] = drafter.sizes.taps
        self.lead = min(_LEAD_TOKENS, drafter.context // 2)
        self._pairs: list[tuple[int, Tensor]] = []
        self._context: Pair | None = None  # The keys and values of the pairs that have been run.

    def add(self, token: int, state: Floats | None) -> None:
        assert state is not None
        self._pairs.append((token, torch.from_numpy(state)))
        # Starts over, since the drafter was not trained on longer texts.
        if len(self._pairs) > self._drafter.context:
            self._pairs, self._context = self._pairs[-max(self.lead, 1) :], None

    @torch.inference_mode()
    def guesses(self) -> Iterator[tuple[int, float]]:
        drafter = self._drafter
        new = self._pairs[0 if self._context is None else self._context[0].shape[2] :]
        if not new:
            return
        tokens, states = zip(*new, strict=True)
        hidden = drafter.start(torch.stack(states)[None].to(drafter.words.device))
        step = drafter.step(hidden, self._embedded(tokens), self._context, None)
        self._context = join(self._context, step.own)
        chain: list[Pair] = []
        while True:
            chance, word = drafter.logits(step.normed[0, -1]).softmax(-1).max(-1)
            token = int(drafter.words[word])
            yield token, float(chance)
            step = drafter.step(step.hidden[:, -1:], self._embedded([token]), self._context, chain)
            chain = [*chain, step.own]

    def _embedded(self, tokens: Sequence[int]) -> Tensor:
        embedded: Tensor = self._embed(self._drafter.words.new_tensor([tokens]))
        return embedded
