import pytest

from foveal.nn.heads import Heads
from foveal.nn.hybrid import GatedDeltaNet
from foveal.nn.linearized import LinearizedAttention

from helpers.layers import DIM, LinearContract, shaken


class TestLinearized(LinearContract):
    @pytest.fixture
    def layer(self):
        return shaken(LinearizedAttention(Heads(DIM, 4, num_kv_heads=2), window=9, sinks=3))


class TestNet(LinearContract):
    @pytest.fixture
    def layer(self):
        return shaken(GatedDeltaNet(Heads(DIM, 4, num_kv_heads=2)))
