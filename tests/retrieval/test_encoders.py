import numpy as np
import pytest
import torch

from foveal.documents.store import Store
from foveal.retrieval.encoders.embedder import Embedder

WINDOWED = {"local_attention": 8, "global_attn_every_n_layers": 2, "num_hidden_layers": 4}
WINDOWED |= {"cls_token_id": 2, "sep_token_id": 3}


@pytest.mark.parametrize(
    ("kind", "pooling", "dtype", "more"),
    [
        ("bert", "mean_tokens", torch.float32, {}),
        ("roberta", "cls_token", torch.bfloat16, {}),
        ("xlm-roberta", "mean_tokens", torch.float16, {}),
        ("modernbert", "cls_token", torch.bfloat16, WINDOWED),
        ("modernbert", "mean_tokens", torch.float32, WINDOWED),
    ],
)
def test_vectors_are_those_of_transformers(encoder_folder, kind, pooling, dtype, more):
    folder, model = encoder_folder(kind, pooling, dtype, **more)
    embedder = Embedder(str(folder), Store(None))
    for length in (0, 3, 4, 40):
        words = np.random.default_rng(length).integers(60, size=length)
        states = model(torch.tensor([[2, *(words + 4), 3]])).last_hidden_state[0]
        expected = states[0] if pooling == "cls_token" else states.mean(0)
        vector = embedder.passage(" ".join(f"w{word}" for word in words))
        assert np.linalg.norm(vector - (expected / expected.norm()).numpy()) < 0.03
    assert np.array_equal(embedder.question("w1 " * 600), embedder.question("w1 " * 700))
