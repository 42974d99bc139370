"""A transformers model's generation config, in the terms of the engine's sampler."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from foveal.engine.sampling import GREEDY_BELOW, GenerationSettings, LogitsFunction
from foveal.models.base import Floats

# For `generate`, whatever the checkpoint's own generation settings say.
ONE_SEQUENCE = {"cache_implementation": None, "num_beams": 1, "num_return_sequences": 1}

# Settings that choose no token, or that the engine decides by itself.
_IGNORED = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "forced_eos_token_id", "stop_strings"),
    *("do_sample", "temperature", "max_length", "max_new_tokens", "max_time", "use_cache"),
    *("output_attentions", "output_hidden_states", "transformers_version", *ONE_SEQUENCE),
}
_SAMPLER_SETTINGS = ("top_k", "top_p", "min_p", "repetition_penalty")


def settings_of(model: Any) -> GenerationSettings:
    """Any setting that the sampler lacks is left to transformers' logits processors."""
    config = model.generation_config
    stops = config.eos_token_id
    stops = tuple(stops) if isinstance(stops, (list, tuple)) else () if stops is None else (stops,)
    defaults, known = config._get_default_generation_params(), vars(type(config)())
    chosen = {
        name: value
        for name, value in vars(config).items()
        if name in known and value not in (None, defaults.get(name)) and not name.startswith("_")
    }
    size = model.config.get_text_config(decoder=True).vocab_size
    suppressed = tuple(token for token in chosen.pop("suppress_tokens", ()) if 0 <= token < size)
    if chosen.keys() - _IGNORED - set(_SAMPLER_SETTINGS):
        return GenerationSettings(stops, processors=partial(_processors, model))
    values = defaults | chosen
    sampling = {k: values[k] for k in _SAMPLER_SETTINGS if k in values}
    return GenerationSettings(stops, suppress_tokens=suppressed, **sampling)


def _processors(
    model: Any, prompt: Sequence[int], max_new_tokens: int, temperature: float
) -> LogitsFunction:
    ids, sample = torch.tensor([prompt]), temperature > GREEDY_BELOW
    processors = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        custom_generate=lambda *_, logits_processor, **__: logits_processor,
        max_new_tokens=max_new_tokens,
        do_sample=sample,
        **({"temperature": temperature} if sample else {}),
        use_cache=False,
        stop_strings=None,
        forced_eos_token_id=None,  # It would pass off an answer that is cut as a whole one.
        **ONE_SEQUENCE,
    )

    @torch.inference_mode()
    def apply(logits: Floats, text: Sequence[int]) -> Floats:
        nonlocal ids
        ids = torch.cat([ids, ids.new_tensor([text[ids.shape[1] :]])], dim=1)
        scores: Floats = processors(ids, torch.from_numpy(logits)[None])[0].numpy()
        return scores

    return apply
