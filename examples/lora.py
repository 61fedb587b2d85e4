"""LoRA (Hu et al., 2021) on a timm transformer: python examples/lora.py [PHOTOS [STEPS]]"""

import sys

import timm
from torch import nn

import metriclab


class LoRA(nn.Module):
    """A frozen linear layer plus a learned update of low rank, which starts at zero."""

    def __init__(self, base, rank=8):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, tokens):
        return self.base(tokens) + self.up(self.down(tokens))


def main(photos=None, steps=60):
    network = timm.create_model(
        "vit_small_patch14_dinov2.lvd142m", pretrained=True, num_classes=0, img_size=98
    )
    network.requires_grad_(False)
    for block in network.blocks[-4:]:
        block.attn.qkv, block.mlp.fc1 = LoRA(block.attn.qkv), LoRA(block.mlp.fc1)

    settings = {"data.image_size": 98, "optimizer.lr": 1e-3, "trainer.max_steps": int(steps)}
    run = metriclab.train(photos, backbone=network, batch_size=32, overrides=settings)
    scores = run.metrics()
    print(f"Test MAP@R: {scores['baseline']['map@r']:.3f} before, {scores['test']['map@r']:.3f} after")
    return run


if __name__ == "__main__":
    main(*sys.argv[1:])
