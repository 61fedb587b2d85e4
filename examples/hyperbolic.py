"""Embeddings in the Poincaré ball, with its distance: python examples/hyperbolic.py [PHOTOS [STEPS]]"""

import sys

import torch
from torch import nn

import metriclab


class PoincareHead(nn.Module):
    """A projection, and the exponential map at the origin. Clipping keeps points off the boundary."""

    def __init__(self, in_features, dim=128, max_norm=0.5):
        super().__init__()
        self.project, self.max_norm = nn.Linear(in_features, dim), max_norm

    def forward(self, features):
        tangent = self.project(features).float()
        length = tangent.norm(dim=1, keepdim=True).clamp(min=1e-6)
        return tangent / length * length.clamp(max=self.max_norm).tanh()


def poincare(anchors, references):
    """B × M distances, for mining, the loss and the scores."""
    denominator = (1 - anchors.square().sum(1, keepdim=True)) * (1 - references.square().sum(1))
    return 2 * torch.asinh(torch.cdist(anchors, references) / denominator.sqrt())


def main(photos=None, steps=100):
    settings = {"optimizer.head_lr": 1e-3, "trainer.max_steps": int(steps)}
    head = PoincareHead(1280)
    run = metriclab.train(photos, backbone="mobilenetv3", head=head, distance=poincare, overrides=settings)
    scores = run.metrics()
    print(f"Test MAP@R: {scores['baseline']['map@r']:.3f} before, {scores['test']['map@r']:.3f} after")
    return run


if __name__ == "__main__":
    main(*sys.argv[1:])
