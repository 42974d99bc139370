"""How far the native blocks and the index each move a real model from transformers, in float32.

The blocks are compared on the text's first tokens, where attention is dense. The index is compared
on the whole text, as in `foveal check`, which takes twice as long for its other figures.
"""

import argparse

import torch
from torch import Tensor
from transformers import PreTrainedModel

import foveal
from foveal.engine.sample import reference_text
from foveal.hf.native.bridge import use_native_blocks
from foveal.loading.checkpoint import Checkpoint
from foveal.tools.check.run import drift

CHUNK = 1024
KEPT = 64  # The last positions of each chunk, whose logits are compared.


def sampled_logits(model: PreTrainedModel, ids: Tensor) -> Tensor:
    """[chunks, KEPT, vocab_size]"""
    cache, kept = None, []
    for chunk in ids.split(CHUNK, 1):
        out = model(chunk, cache=cache, use_cache=True, logits_to_keep=KEPT)
        cache = out.cache
        kept.append(out.logits[0])
    return torch.stack(kept)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--chunks", type=int, default=8, help=f"of {CHUNK} tokens")
    args = parser.parse_args()

    checkpoint = Checkpoint(args.model)
    length = min(args.chunks, (checkpoint.context_length or 1 << 30) // CHUNK) * CHUNK
    ids = torch.tensor([checkpoint.tokenizer().encode(reference_text()[: 10 * length])[:length]])
    model = checkpoint.plain_model()
    first, expected = model(ids[:, :KEPT]).logits, sampled_logits(model, ids)

    indexed = sampled_logits(foveal.enable(model), ids)
    print(f"{args.model}, {ids.shape[1]} tokens")
    print(f"keys attended exactly: {foveal.status(model).exact_fraction:.1%}")
    overall = drift(indexed.flatten(0, 1), expected.flatten(0, 1))
    print(f"mean KL from the index: {overall.mean_kl:.2g}")
    print(f"mean KL at the text's end: {drift(indexed[-1], expected[-1]).mean_kl:.2g}")

    use_native_blocks(foveal.disable(model))
    if reason := foveal.status(foveal.enable(model, cache_dtype=torch.float32)).unfused_reason:
        raise SystemExit(f"the model does not run natively: {reason}")
    difference = (model(ids[:, :KEPT]).logits - first).abs().max()
    print(f"largest difference of the blocks' logits: {difference:.2g}")


if __name__ == "__main__":
    main()
