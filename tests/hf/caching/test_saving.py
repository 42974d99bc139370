import copy
import gc
import json
import os
import pickle
import random
import shutil
from pathlib import Path

import peft
import pytest
import torch
import xxhash
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import foveal
from foveal.errors import FovealError

from helpers.caches import filled
from helpers.files import flip, full_disk
from helpers.models import CACHES, SMOL, assert_same, enabled, tiny, tokens, watch_tokens
from helpers.text import prose

pytestmark = pytest.mark.filterwarnings("ignore:Foveal can serve no layer")

FIXTURES = Path(__file__).parents[2] / "fixtures" / "v1"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache.safetensors"


@pytest.mark.parametrize("length", [3, 700])
@pytest.mark.parametrize("kind", CACHES)
def test_a_loaded_cache_continues_as_the_plain_model_does(kind, length, path):
    family, changes = CACHES[kind]
    dense, ids = tiny(family, **changes), tokens(length + 17, batch=2)
    first, second = enabled(dense), enabled(dense)
    filled(first, ids[:, :length]).save(path)
    cache, seen = foveal.Cache.load(path, second), watch_tokens(second)
    assert torch.equal(cache.token_ids, ids[:, :length])
    logits = [second(part, cache=cache).logits for part in (ids[:, length:-1], ids[:, -1:])]
    assert_same(torch.cat(logits, 1), dense(ids).logits[:, length:])
    assert seen == ids[0, length:].tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_saving_changes_no_bit_of_what_goes_through_the_codes(dtype, path):
    model, ids = foveal.enable(tiny().to(dtype)), tokens(4110)
    cache = filled(model, ids[:, :4099])
    cache.save(path)
    foveal.Cache.load(path, model).save(path)
    loaded = model(ids[:, 4099:], cache=foveal.Cache.load(path, model)).logits
    assert torch.equal(loaded, model(ids[:, 4099:], cache=cache).logits)
    assert foveal.status(model).exact_fraction < 0.7
    assert path.stat().st_mode & 0o777 == 0o600
    assert torch.equal(load_file(path)["layers.1.keys"], cache.layers[1].index.keys[:, :, :4099])


@pytest.mark.pretrained
def test_a_real_model_writes_on_from_a_saved_cache(tokenizer, path):
    ids, model = tokenizer(prose(4000), return_tensors="pt").input_ids, foveal.load(SMOL)
    expected = model.generate(ids, max_new_tokens=5)
    filled(model, ids[:, :-4]).save(path)
    seen = watch_tokens(model)
    out = model.generate(ids, cache=foveal.Cache.load(path, model), max_new_tokens=5)
    assert torch.equal(out, expected)
    assert seen == out[0, -9:-1].tolist()


@pytest.mark.parametrize("memory", [None, "1MB"])
@pytest.mark.parametrize("weights", ["float32", "int8", "rot8"])
def test_format_version_1_opens(weights, memory):
    """These files stand for what users have stored. Never write them again."""
    model = foveal.load(FIXTURES / "model", weights=weights, memory=memory)
    cache = foveal.Cache.load(FIXTURES / f"{weights.replace('rot8', 'int8')}.safetensors", model)
    ids = torch.arange(660).square()[None] % 61
    assert torch.equal(cache.token_ids, ids[:, :650])
    expected = model(ids).logits[:, 650:]
    # int8 grows the last bits of another release's sums. rot8 takes int8's file.
    tolerance = {"float32": 0.1, "int8": 0.2, "rot8": 0.5}[weights]
    logits = model(ids[:, 650:], cache=cache).logits
    torch.testing.assert_close(logits, expected, atol=tolerance, rtol=0)


def test_an_empty_cache(path):
    model, ids = enabled(tiny()), tokens(5)
    foveal.Cache(model).save(path)
    assert_same(model(ids, cache=foveal.Cache.load(path, model)).logits, model(ids).logits)


def test_the_tokens_follow_the_cache(path):
    model, ids = enabled(tiny()), tokens(40)
    cache = filled(model, ids[:, :30])
    out = model.generate(ids, cache=cache, num_beams=3, max_new_tokens=6)
    assert cache.token_ids.shape == (3, 45)
    assert out[0, :-1].tolist()[:41] in cache.token_ids[:, :41].tolist()
    cache.crop(-2)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([5, 0]))
    cache.save(path)
    loaded, more = foveal.Cache.load(path, model), tokens(3, batch=2)
    expected = model(torch.cat([loaded.token_ids, more], 1)).logits[:, -3:]
    assert_same(model(more, cache=loaded).logits, expected)
    model(inputs_embeds=torch.randn(2, 2, 96), cache=loaded)
    assert loaded.token_ids[0, -3:].tolist() == [more[0, -1], -1, -1]


def test_copies_and_caches_that_a_call_made_can_be_saved(path):
    model, ids = enabled(tiny()), tokens(9)
    cache = model(ids).cache
    copy.deepcopy(cache).save(path)
    assert torch.equal(foveal.Cache.load(path, model).token_ids, ids)
    assert torch.equal(pickle.loads(pickle.dumps(cache)).token_ids, ids)


@pytest.mark.parametrize("weights", ["float32", "rot8"])
def test_the_same_model_in_another_folder_is_accepted(weights, tmp_path, path):
    tiny().save_pretrained(tmp_path / "a")
    model = foveal.load(tmp_path / "a", weights=weights)
    filled(model, tokens(9)).save(path)
    moved = foveal.load(shutil.copytree(tmp_path / "a", tmp_path / "b"), weights=weights)
    assert foveal.Cache.load(path, moved).get_seq_length() == 9
    plain = foveal.enable(AutoModelForCausalLM.from_pretrained(tmp_path / "b"))
    if weights == "rot8":
        with pytest.raises(FovealError, match="weight format is rot8, not float32"):
            foveal.Cache.load(path, plain)
    else:
        assert foveal.Cache.load(path, plain).get_seq_length() == 9


def rebuilt(model, **changes):
    other = tiny(**changes)
    other.load_state_dict(model.state_dict())
    return other


def nudged(model, name):
    model.state_dict()[name].view(-1)[-1] += 1e-3
    return model


def with_lora(model):
    config = peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


def with_other_frequencies(model):
    model.model.rotary_emb.inv_freq *= 1.001
    return model


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (lambda m: nudged(m, "model.layers.1.mlp.up_proj.weight"), {}, "weights: layers.1.mlp.up"),
        (lambda m: nudged(m, "lm_head.weight"), {}, "output head"),
        (with_lora, {}, "another adapter"),
        (lambda m: rebuilt(m, rope_theta=5000.0), {}, "other rotary settings"),
        (with_other_frequencies, {}, "other rotary settings"),
        (lambda m: rebuilt(m, rms_norm_eps=0.1), {}, "rms_norm_eps was 1e-06, not 0.1"),
        (lambda m: rebuilt(m, sliding_window=16), {}, "sliding_window was None, not 16"),
        (lambda m: rebuilt(m, output_multiplier=2), {}, "output_multiplier"),
        (lambda m: tiny("mistral"), {}, "architecture is llama, not mistral"),
        (lambda m: m.bfloat16(), {}, "weight format is float32, not bfloat16"),
        (lambda m: m, {"threshold": 0.02}, "threshold is 0.01, not 0.02"),
        (lambda m: m, {"cache_dtype": torch.float32}, "storage type.* is float16, not float32"),
    ],
)
def test_another_model_is_refused_with_the_reason(change, options, reason, path):
    dense = tiny()
    model = foveal.enable(copy.deepcopy(dense))
    filled(model, tokens(9)).save(path)
    with pytest.raises(FovealError, match=reason):
        foveal.Cache.load(path, foveal.enable(change(dense), **options))


def test_adapters_count_by_their_weights_and_their_state(path):
    dense = tiny()
    model, other = (foveal.enable(with_lora(copy.deepcopy(dense))) for _ in range(2))
    cache = filled(model, tokens(9))
    cache.save(path)
    assert foveal.Cache.load(path, copy.deepcopy(model)).get_seq_length() == 9
    with pytest.raises(FovealError, match="another adapter"):
        foveal.Cache.load(path, other)
    with model.disable_adapter():
        with pytest.raises(FovealError, match="another adapter"):
            foveal.Cache.load(path, model)
        with pytest.raises(FovealError, match="adapters that it has now"):
            cache.save(path)


def test_a_cache_is_not_saved_under_a_false_name(path):
    model = foveal.enable(tiny())
    cache = filled(model, tokens(9))
    foveal.enable(model, threshold=0.5)
    cache.save(path)
    with pytest.raises(FovealError, match=r"threshold is 0\.01, not 0\.5"):
        foveal.Cache.load(path, model)
    model(tokens(2), cache=cache)
    with pytest.raises(FovealError, match="several thresholds"):
        cache.save(path)
    cache.crop(-2)
    cache.save(path)
    model.model.norm.weight.mul_(2)
    with pytest.raises(FovealError, match="weights and adapters that it has now"):
        cache.save(path)
    del model
    gc.collect()
    with pytest.raises(FovealError, match="without its model"):
        cache.save(path)


@pytest.mark.parametrize("made_by", ["the user", "load", "a call"])
def test_an_edit_through_data_is_seen(made_by, path):
    model, ids = enabled(tiny()), tokens(9)
    cache = model(ids).cache if made_by == "a call" else filled(model, ids)
    cache.save(path)
    cache = foveal.Cache.load(path, model) if made_by == "load" else cache
    weight = model.model.layers[0].self_attn.k_proj.weight.data
    edited = weight if made_by == "a call" else weight[3, 5]  # A call only samples the weights.
    edited.neg_()
    with pytest.raises(FovealError, match="weights and adapters that it has now"):
        cache.save(path)
    edited.neg_()
    cache.save(path)


def test_a_padded_cache_of_the_first_release_needs_its_mask_once():
    """The file has 20 tokens of these two rows. Never write it again."""
    model = foveal.load(FIXTURES / "model", weights="float32")
    mask = (torch.arange(30) >= torch.tensor([[0], [7]])).long()
    ids = (2 + torch.arange(60).square().view(2, 30) % 59) * mask
    expected = model(ids, mask).logits[:, 20:]
    cache = foveal.Cache.load(FIXTURES / "padded-without-mask.safetensors", model)
    with pytest.raises(FovealError, match="looks padded"):
        model(ids[:, 20:], cache=cache)
    other = copy.deepcopy(cache)
    first = model(ids[:, 20:25], mask[:, :25], cache=cache).logits
    assert_same(torch.cat([first, model(ids[:, 25:], cache=cache).logits], 1), expected)
    options = {"attention_mask": mask, "max_new_tokens": 8}
    assert torch.equal(model.generate(ids, cache=other, **options), model.generate(ids, **options))


@pytest.mark.parametrize("memory", [None, "1MB"])
def test_a_stored_cache_with_its_mask_positions_and_row_checksums_opens(memory):
    """The file has 140 tokens of these two rows. Never write it again."""
    model = foveal.load(FIXTURES / "model", weights="float32", memory=memory)
    mask = (torch.arange(150) >= torch.tensor([[0], [7]])).long()
    ids = 2 + torch.arange(300).square().view(2, 150) % 59
    cache = foveal.Cache.load(FIXTURES / "padded.safetensors", model)
    logits, expected = model(ids[:, 140:], cache=cache).logits, model(ids[1:, 7:]).logits
    torch.testing.assert_close(logits[1:], expected[:, -10:], atol=0.1, rtol=0)
    assert torch.equal(load_file(FIXTURES / "padded.safetensors")["attention_mask"], mask[:, :140])


def test_no_cut_or_altered_file_opens(path):
    model, rng = foveal.enable(tiny()), random.Random(0)
    filled(model, tokens(130)).save(path)
    data = path.read_bytes()
    header = 8 + int.from_bytes(data[:8], "little")
    for size in (0, 7, 8, header - 1, header, len(data) // 2, len(data) - 1):
        path.write_bytes(data[:size])
        with pytest.raises(FovealError, match="is damaged"):
            foveal.Cache.load(path, model)
    for at in [*rng.sample(range(header), 150), *rng.sample(range(header, len(data)), 50), -1]:
        path.write_bytes(data)
        flip(path, at)
        with pytest.raises(FovealError, match="damaged"):
            foveal.Cache.load(path, model)


def test_other_files_are_named_for_what_they_are(path, tmp_path):
    model = foveal.enable(tiny())
    with pytest.raises(FovealError, match="No such file"):
        foveal.Cache.load(path, model)
    with pytest.raises(FovealError, match="not a regular file"):
        foveal.Cache.load(tmp_path, model)
    with pytest.raises(FovealError, match="not a foveal-cache file"):
        foveal.Cache.load(FIXTURES / "model" / "model.safetensors", model)
    save_file({}, path, {"format": "foveal-cache", "version": "2"})
    with pytest.raises(FovealError, match="has format version 2, but this release reads up to"):
        foveal.Cache.load(path, model)


def test_the_checksums_are_as_documented(path):
    model = foveal.enable(tiny())
    filled(model, tokens(3)).save(path)
    with safe_open(path, "np") as file:
        metadata, ids = file.metadata(), file.get_tensor("token_ids")
    assert metadata["checksum"] == xxhash.xxh3_128_hexdigest(metadata["manifest"].encode())
    expected = xxhash.xxh3_128_hexdigest(b"int64 [1, 3]" + ids.tobytes())
    assert json.loads(metadata["manifest"])["checksums"]["token_ids"] == expected
    stored, weights = load_file(path), [(n * n * 2654435761 % 2**32) >> 11 | 1 for n in range(2049)]
    key, value = (stored[f"layers.1.{x}"][0, 1, 2].numpy().view("<u4") for x in ("keys", "values"))
    total = sum(int(word) * weights[n] for n, word in [*enumerate(key, 1), *enumerate(value, 1025)])
    assert stored["layers.1.row_checksums"].numpy().view("<u4")[0, 1, 2] == total % (2**32 - 5)


def test_a_failed_save_keeps_the_file_before(path, tmp_path):
    model = foveal.enable(tiny())
    cache = filled(model, tokens(9))
    cache.save(path)
    model(tokens(9), cache=cache)
    with pytest.raises(FovealError, match=r"cannot write.*too large"), full_disk():
        cache.save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert (foveal.Cache.load(path, model).get_seq_length(), cache.get_seq_length()) == (9, 18)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FovealError, match="not a regular file"):
        cache.save(tmp_path / "pipe")
    with pytest.raises(FovealError, match="No such file"):
        cache.save(tmp_path / "missing" / "cache")
