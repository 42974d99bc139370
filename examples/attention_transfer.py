"""Transfers a LayerScale teacher's attention to students that see a tenth of the digits.

python examples/attention_transfer.py
"""

import argparse
from collections import defaultdict

import torch
from digits import Digits
from torch import Tensor, nn
from toy import over_seeds, train
from transformers import Dinov2Config, Dinov2ForImageClassification

from foveal.convert import AttentionTransfer

MODES = ("no transfer", "copy", "distil")
BATCH = 32
WEIGHT = 3.0  # Of the loss on maps, as in the papers.


def build(layer_scale: bool) -> nn.Module:
    """Four layers over 16 patches and a class token."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4, "mlp_ratio": 2}
    image = {"image_size": 8, "patch_size": 2, "num_channels": 1, "num_labels": 10}
    config = Dinov2Config(**sizes, **image, layerscale_value=0.1, initializer_range=0.1)
    model = Dinov2ForImageClassification(config)
    if not layer_scale:
        for layer in model.dinov2.encoder.layer:
            layer.layer_scale1 = layer.layer_scale2 = nn.Identity()
    return model


def study(transfer: AttentionTransfer, mode: str, few: Digits, test: Digits, steps: int) -> float:
    run = transfer.copy if mode == "copy" else transfer.student

    def loss() -> Tensor:
        inputs = few.sample(BATCH).inputs()
        if mode != "distil":
            return run(**inputs).loss
        output, map_loss = transfer.distil(**inputs)
        return output.loss + WEIGHT * map_loss

    train(transfer.student, loss, steps)
    return test.accuracy(run)


def trial(seed: int, steps: int) -> dict[str, float]:
    training, test = Digits.split()
    torch.manual_seed(seed)
    teacher, few = build(layer_scale=True), training.sample(len(training.labels) // 10)
    train(teacher, lambda: teacher(**training.sample(BATCH).inputs()).loss, 3 * steps)
    results = {"teacher, on all labels": test.accuracy(teacher)}
    for name, layer_scale in {"plain": False, "with LayerScale": True}.items():
        for mode in MODES:
            torch.manual_seed(1000 + seed)  # Students start alike, and unlike their teacher.
            transfer = AttentionTransfer(teacher, build(layer_scale))  # Warns of a plain student.
            results[f"{name}, {mode}"] = study(transfer, mode, few, test, steps)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=250, help="a teacher takes three times more")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    results = defaultdict(list)
    for seed in range(args.seeds):
        for name, accuracy in trial(seed, args.steps).items():
            results[name].append(accuracy)
    print("Test accuracy (%)")
    for name, accuracies in results.items():
        print(f"{name:30}{over_seeds(accuracies, 1)}")


if __name__ == "__main__":
    main()
