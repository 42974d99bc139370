from itertools import islice
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from scipy.stats import chisquare
from torch.testing import assert_close
from transformers import DynamicCache, TextIteratorStreamer

import foveal
from foveal.convert.converted import Recipe
from foveal.decode import Drafter, generation, measure_drift, speculate, train_drafter
from foveal.decode.eagle.drafter import EagleProposer, Sizes
from foveal.decode.eagle.training import Recording
from foveal.engine import drafts
from foveal.errors import FovealError
from foveal.hf.hooks.layer_inputs import with_layer_inputs

from helpers.layers import rotated
from helpers.models import LONGROPE, SMOL, VOCAB, enabled, tiny, tokens

FIXTURE = Path(__file__).parents[1] / "fixtures" / "v1" / "drafter"
SWITCHES = pytest.mark.parametrize("fixed", [False, True])


def untrained(model, fixed=True, length=24):
    return train_drafter(model, tokens(length, 2), steps=1, fc_norm=fixed, norm_output=fixed)


@pytest.fixture
def eager_drafts(monkeypatch):
    """Every guess is verified, however doubtful."""
    monkeypatch.setattr(generation, "_draft_cost", lambda model: 0)
    monkeypatch.setattr(drafts, "MAX_DRAFT_TOKENS", 3)


@pytest.mark.parametrize("options", [{}, {"threshold": 0.01, "memory": "20MB"}, None])
def test_taps_are_the_layers_inputs_on_every_path(reload, options):
    plain, ids = tiny(num_hidden_layers=5), tokens(30, 2)
    expected = plain(ids, output_hidden_states=True)
    model = reload(plain, **options or {})
    if options is None:
        foveal.disable(model)
    output, states = with_layer_inputs(model, (3, 0, 3), lambda **more: model(ids, **more))
    assert_close(
        states, torch.stack([expected.hidden_states[i] for i in (3, 0, 3)], 2), atol=1e-3, rtol=0
    )
    assert torch.equal(output.logits, model(ids).logits)
    assert output.hidden_states is None


@SWITCHES
def test_unrolling_equals_a_causal_layer_on_each_chain(fixed):
    drafter, states, embedded = (
        untrained(tiny(), fixed),
        torch.randn(1, 7, 3, 96),
        torch.randn(1, 9, 96),
    )
    steps, heads = list(drafter.unroll(states, embedded)), drafter.heads
    for column in (0, 6):
        inputs = drafter.start(states)[0, : column + 1]
        for step in steps:
            x = torch.cat(
                [drafter.token_norm(embedded[0, : len(inputs)]), drafter.hidden_norm(inputs)], -1
            )
            q, k = (
                rotated(project(x).double()).float() for project in (heads.q_proj, heads.k_proj)
            )
            u = inputs[-1] + heads.o_proj((q[-1] @ k.T / 8).softmax(-1) @ heads.v_proj(x))
            gate, up = drafter.up(drafter.mlp_norm(u)).chunk(2)
            u = u + drafter.down(gate * gate.sigmoid() * up)
            assert_close(step.normed[0, column], drafter.norm(u))
            inputs = torch.cat([inputs, (drafter.norm(u) if fixed else u)[None]])


@SWITCHES
def test_each_fix_does_what_it_promises(fixed):
    drafter, states = untrained(tiny(), fixed), torch.randn(1, 7, 3, 96)
    scaled = states * torch.tensor([1, 50, 1])[:, None]
    assert torch.allclose(drafter.start(scaled), drafter.start(states), atol=1e-4) == fixed
    for step in drafter.unroll(scaled, torch.randn(1, 9, 96)):
        size = (step.hidden / drafter.norm.weight).square().mean(-1)
        assert torch.allclose(size, torch.ones(()), atol=1e-4) == fixed


def test_cached_drafting_equals_unrolling():
    model, ids = tiny(), tokens(12)[0]
    drafter, states = untrained(model), torch.randn(12, 3, 96)
    following = EagleProposer(drafter, model.get_input_embeddings())
    for count, pair in enumerate(zip(ids.tolist(), states.numpy(), strict=True), 1):
        following.add(*pair)
        if count in (5, 6, 12):
            draft, chances = zip(*islice(following.guesses(), 3), strict=True)
            text = torch.cat([ids[:count], torch.tensor(draft[:-1])])[None]
            steps = drafter.unroll(states[None, :count], model.get_input_embeddings()(text))
            best = torch.stack([drafter.logits(s.normed[0, -1]) for s in steps]).softmax(-1).max(-1)
            assert list(draft) == drafter.words[best.indices].tolist()
            assert_close(torch.tensor(chances), best.values)


@pytest.mark.usefixtures("eager_drafts")
@pytest.mark.parametrize("wrap", [lambda model: model, enabled, Recipe("orthros", 7, 2).apply])
@pytest.mark.parametrize("kind", ["lookup", "drafter"])
@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True, "top_k": 3, "repetition_penalty": 1.2}]
)
def test_the_output_is_generates(wrap, kind, options):
    model, results = wrap(tiny("qwen3")), []
    draft = untrained(model) if kind == "drafter" else kind
    for ids in (tokens(1), tokens(70)):
        for run in (model.generate, lambda *a, **k: speculate(model, *a, draft=draft, **k)):
            torch.manual_seed(1)
            results.append(run(ids, max_new_tokens=30, **options))
        assert torch.equal(*results[-2:])


@pytest.mark.slow
@pytest.mark.usefixtures("eager_drafts")
def test_samples_follow_the_models_distribution():
    model, ids = (
        tiny(vocab_size=3, num_hidden_layers=1, initializer_range=0.05, pad_token_id=None),
        torch.tensor([[1, 2, 0, 0, 2, 1, 1]]),
    )
    endings = torch.cartesian_prod(*[torch.arange(3)] * 3)
    logits = model(torch.cat([ids.expand(27, -1), endings], 1)).logits[:, -4:-1].double()
    expected = logits.softmax(-1).gather(-1, endings[..., None]).prod(1)[:, 0]
    counts = torch.zeros(27)
    for _ in range(400):
        new = speculate(model, ids, max_new_tokens=3, do_sample=True)[0, -3:]
        counts[new @ torch.tensor([9, 3, 1])] += 1
    assert chisquare(counts.double(), 400 * expected).pvalue > 0.01
    assert chisquare(counts).pvalue < 1e-4  # The test can tell distributions apart.


def test_training_makes_drafts_that_are_accepted(eager_drafts):
    model = tiny(num_hidden_layers=4)
    texts = model.generate(tokens(4, 2), max_new_tokens=28)
    before = measure_drift(untrained(model), model, texts, start=4, depth=3)
    drafter = train_drafter(model, texts, steps=80, depth=3, learning_rate=5e-3)
    after = measure_drift(drafter, model, texts, start=4, depth=3)
    assert before[0].accepted < 0.2 < 0.4 < after[2].accepted <= after[0].accepted
    assert [d.first + d.context + d.drafted for d in after] == pytest.approx([1] * 3)
    assert after[0].drafted == after[0].even == 0 < after[1].even < after[2].even
    passes = []
    model.register_forward_hook(lambda *_: passes.append(None))
    assert torch.equal(speculate(model, texts[:1, :4], draft=drafter, max_new_tokens=28), texts[:1])
    assert len(passes) < 16
    following, ids, right = (
        EagleProposer(drafter, model.get_input_embeddings()),
        texts[0].tolist(),
        [],
    )
    for place, state in enumerate(Recording.of(model, texts[:1]).states[0, :-3], 1):
        following.add(ids[place], state.float().numpy())
        right.append(next(following.guesses())[0] == ids[place + 1])
    measured = measure_drift(drafter, model, texts[:1], start=4, depth=3)[0].accepted
    assert measured == pytest.approx(sum(right[3:]) / len(right[3:]))
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.usefixtures("eager_drafts")
def test_a_cache_is_reused_and_ends_as_generate_leaves_it():
    model, ids = enabled(tiny()), tokens(20).repeat(1, 2)
    whole = model.generate(ids, max_new_tokens=12)
    cache, stop = foveal.Cache(model), int(whole[0, -4])
    model(ids[:, :25], cache=cache)
    result = speculate(model, ids, cache=cache, max_new_tokens=12, eos_token_id=stop)
    assert torch.equal(result, model.generate(ids, max_new_tokens=12, eos_token_id=stop))
    assert torch.equal(cache.token_ids, result[:, :-1])


@pytest.mark.usefixtures("eager_drafts")
def test_drafts_stop_at_the_last_position_and_leave_with_an_interruption():
    model, ids = tiny("gpt2", max_position_embeddings=40), tokens(38)
    drafter, stop = untrained(model), int(model.generate(ids, max_new_tokens=2)[0, -1])
    options = {"draft": drafter, "max_new_tokens": 30, "attention_mask": None}
    assert speculate(model, ids, eos_token_id=stop, **options)[0, -1] == stop

    def interrupt(ids, scores):
        raise KeyboardInterrupt

    cache = DynamicCache()
    with pytest.raises(KeyboardInterrupt):
        speculate(model, ids[:, :9], cache=cache, logits_processor=[interrupt], **options)
    assert cache.get_seq_length() == 8


def test_version_1_opens_and_saving_keeps_everything(tmp_path):
    drafter, sample = Drafter.load(FIXTURE), load_file(FIXTURE / "sample.safetensors")
    drafter.save(tmp_path / "new")
    for opened in (drafter, Drafter.load(tmp_path / "new")):
        *_, last = opened.unroll(sample["states"], sample["tokens"])
        assert_close(opened.logits(last.normed), sample["logits"])
        assert opened.sizes == Sizes(8, 2, VOCAB)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda m: speculate(m, tokens(5, 2)), r"\[1, tokens\]"),
        (lambda m: speculate(m, tokens(2), attention_mask=torch.tensor([[0, 1]])), "padding"),
        (lambda m: speculate(m, torch.tensor([[5, 0, 7]]), eos_token_id=9), "padding"),
        (lambda m: speculate(m, tokens(2), attention_mask=torch.ones(1, 5)), "whole text"),
        (lambda m: speculate(m, tokens(2), position_ids=tokens(2)), "not position_ids"),
        (lambda m: train_drafter(m, Recording.of(tiny(vocab_size=200), tokens(5))), "another"),
        (lambda m: speculate(m, tokens(5), num_beams=2, max_new_tokens=2), "no beams"),
        (lambda m: speculate(m, tokens(5), draft="eagle"), "'lookup' or a Drafter"),
        (lambda m: speculate(m, tokens(5), stop_strings="a"), "tokenizer"),
        (lambda m: speculate(m, tokens(5), draft=Drafter.load(FIXTURE)), "dim 8, not 96"),
        (lambda m: speculate(tiny("gemma3_text"), tokens(5), max_new_tokens=2), "tokens back"),
        (lambda m: speculate(tiny("phi3", **LONGROPE), tokens(5), max_new_tokens=2), "longrope"),
        (lambda m: train_drafter(m, tokens(2)), "length must be"),
        (lambda m: train_drafter(m, tokens(9) + VOCAB), "token ids"),
        (lambda m: Recording.of(m, tokens(9).float()), "int64"),
        (lambda m: Drafter.load("missing"), "cannot read"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(FovealError, match=message):
        mistake(tiny())


@pytest.mark.pretrained
@pytest.mark.usefixtures("eager_drafts")
def test_a_real_model_streams_stops_and_answers_through_a_drafter(tokenizer, tmp_path):
    model = foveal.load(SMOL)
    ids = tokenizer("one, two, three, four, five, six,", return_tensors="pt").input_ids
    options = {"max_new_tokens": 12, "stop_strings": "nine", "tokenizer": tokenizer}
    expected = model.generate(ids, **options)
    train_drafter(model, expected, steps=10, words=64).save(tmp_path)
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True)
    result = speculate(model, ids, draft=Drafter.load(tmp_path), streamer=streamer, **options)
    assert torch.equal(result, expected)
    assert "".join(streamer) == " seven, eight, nine"
    plain, drafted = (
        foveal.Session(SMOL, draft=draft).ask("Count to ten in words.", max_new_tokens=12)
        for draft in (None, tmp_path)
    )
    assert drafted.text == plain.text
    assert drafted.drafted_tokens > 0
