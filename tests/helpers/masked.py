"""Tiny masked language models: transformers' own, and stand-ins for LLaDA's and Dream's code."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn.functional import linear
from torch.nn.functional import scaled_dot_product_attention as sdpa
from transformers import AutoConfig, AutoModelForMaskedLM

VOCAB, MASK = 61, 60
FAMILIES = {
    "bert": {},
    "roberta": {},
    "albert": {"embedding_size": 16},  # One layer, called three times.
    "distilbert": {"hidden_dim": 48},
    "modernbert": {  # The first layer is global, and the others have a window of 3 either side.
        "local_attention": 6,
        **dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 1),
    },
    "convbert": {"embedding_size": 32},  # It sees its padding.
    "mpnet": {},  # It has no SDPA.
    "squeezebert": {"embedding_size": 32},  # Its attentions are logits.
    "longformer": {"attention_window": 4},  # Its attentions are bands.
}


def masked_lm(family="modernbert", attention=None):
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
    config = AutoConfig.for_model(
        family, vocab_size=VOCAB, pad_token_id=1, intermediate_size=48, **sizes, **FAMILIES[family]
    )
    config.max_position_embeddings = 64
    model = AutoModelForMaskedLM.from_config(config, attn_implementation=attention)
    for weight in model.parameters():  # Large enough to make attention and confidence uneven.
        if weight.ndim > 1:
            nn.init.normal_(weight, std=0.3)
    return model.eval()


def holed(length, holes, batch=1):
    ids = torch.randint(2, MASK, (batch, length))
    return ids.scatter(1, torch.rand(batch, length).argsort()[:, :holes], MASK)


class _Custom(nn.Module):
    """Bidirectional layers with RoPE and grouped keys, outside transformers' registry."""

    def __init__(self, model_type, mask_token_id=MASK):
        super().__init__()
        self.config = SimpleNamespace(model_type=model_type, mask_token_id=mask_token_id)
        self.embedding, self.head = nn.Embedding(VOCAB, 32), nn.Linear(32, VOCAB)
        self.layers = nn.ModuleList(nn.Linear(32, 64) for _ in range(2))
        for layer in (*self.layers, self.head):
            nn.init.normal_(layer.weight, std=0.3)

    def states(self, ids, mask, positions=None, eager=False):
        positions = torch.arange(ids.shape[1])[None] if positions is None else positions
        angles = positions[:, None, :, None] * 0.3 ** torch.arange(4)
        turn = torch.polar(torch.ones_like(angles), angles)
        x, attentions = self.embedding(ids), []
        for layer in self.layers:
            q, k, v = layer(x).unflatten(-1, (8, 8)).transpose(1, 2).split([4, 2, 2], dim=1)
            q, k = (torch.view_as_real(torch.complex(*y.chunk(2, -1)) * turn) for y in (q, k))
            q, k, v = q.flatten(3), k.flatten(3).repeat_interleave(2, 1), v.repeat_interleave(2, 1)
            if eager:
                attentions.append((q @ k.mT / 8**0.5 + (0 if mask is None else mask)).softmax(-1))
            y = attentions[-1] @ v if eager else sdpa(q, k, v, attn_mask=mask, is_causal=False)
            x = nn.functional.rms_norm(x + y.transpose(1, 2).flatten(2), [32])
        return x, attentions


class LLaDA(_Custom):
    """Takes a 2-D mask, refuses to return attention, and may project with its embedding."""

    def __init__(self, tied=False, flash=False, **config):
        super().__init__("llada", **config)
        self.tied, self.flash = tied, flash

    def get_output_embeddings(self):
        return self.embedding if self.tied else self.head

    def forward(self, input_ids, attention_mask=None, output_attentions=None, use_cache=True):
        assert not use_cache
        if output_attentions:
            raise ValueError("output_attentions is not supported")
        if attention_mask is not None:
            assert attention_mask.ndim == 2
            attention_mask = (1.0 - attention_mask[:, None, None]) * torch.finfo().min
        x, _ = self.states(input_ids, attention_mask, eager=self.flash)
        logits = linear(x, self.embedding.weight) / 4 if self.tied else self.head(x)
        return SimpleNamespace(logits=logits)


class Dream(_Custom):
    """Takes a 4-D additive mask, and returns attention by turning eager."""

    def __init__(self, **config):
        super().__init__("Dream", **config)

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, attention_mask=None, position_ids=None, output_attentions=False):
        if attention_mask is not None:
            assert attention_mask.ndim == 4
            assert attention_mask.is_floating_point()
        x, attentions = self.states(input_ids, attention_mask, position_ids, output_attentions)
        return SimpleNamespace(logits=self.head(x), attentions=attentions)


class Pairs(nn.Module):
    """The exact posterior of texts in which tokens 2i and 2i + 1 are one fair coin, 0 or 1."""

    config = SimpleNamespace(mask_token_id=2)

    def forward(self, input_ids):
        batch, length = input_ids.shape
        partner = torch.eye(length)[torch.arange(length) ^ 1].expand(batch, 1, -1, -1)
        tokens = nn.functional.one_hot(input_ids, 3).float()[:, None]
        seen = sdpa(partner, torch.eye(length).expand_as(partner), tokens, scale=50.0)
        return SimpleNamespace(logits=50 * seen[:, 0])
