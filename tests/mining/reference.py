"""Batches, plain float64 loops and config loading, shared by the tests of miners and losses."""

from pathlib import Path

import pytest
import torch
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate
from omegaconf import OmegaConf

from metriclab import mining
from metriclab.mining import batch as batch_module
from metriclab.mining import counting

CONFIGS = Path(__file__).parents[2] / "configs"
CLASSES, DIM = 5, 4

# With a margin of 1, the lattice's distances of 0, 1 and 2 tie exactly at both ends of the band.
EXACT_MINERS = [
    mining.AllMiner(),
    mining.HardMiner(),
    mining.HardestMiner(),
    mining.SemiHardMiner(0.3),
    mining.SemiHardMiner(1.0),
    mining.MultiSimilarityMiner(0.5),
]
LAYOUTS = {
    "dense, compared": (10**9, 10**9, 2**19),
    "dense, searched": (10**9, 0, 100),
    "compact, compared": (0, 10**9, 300),
    "compact, searched": (0, 0, 2**19),
}


def layouts():
    """Run the loop's body once on each code path that sizes and devices choose between."""
    for name, (compact_from, few_limits, block) in LAYOUTS.items():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(batch_module, "MIN_REFERENCES_FOR_SPARSE", compact_from)
            patch.setattr(counting, "MAX_LINEAR_THRESHOLDS", few_limits)
            patch.setattr(counting, "CPU_BLOCK", block)
            yield name


def sample(seed, size=13):
    """Uneven classes. Odd seeds lie on a lattice whose cosines are exact, and full of ties and duplicates."""
    torch.manual_seed(seed)
    labels = torch.randint(CLASSES, (size,))
    if seed % 2 == 0:
        return torch.randn(size, DIM, dtype=torch.float64) + 0.5, labels
    points = torch.cat([torch.eye(DIM), -torch.eye(DIM), torch.randint(2, (6, DIM)) - 0.5]).double()
    return points[torch.randint(len(points), (size,))] * 2.0 ** torch.randint(3, (size, 1)), labels


class Loops:
    """Cosines, distances and each anchor's positives and negatives, by their definitions."""

    def __init__(self, embeddings, labels, memory=None):
        self.unit = references = embeddings / embeddings.norm(dim=1, keepdim=True)
        self.labels = others = labels.tolist()
        same_sample = {(a, a) for a in range(len(labels))}
        if memory is not None:
            references, others = torch.cat([self.unit, memory.points]), others + memory.labels.tolist()
            same_sample |= {(a, len(labels) + j) for a, j in memory.is_same_sample.nonzero().tolist()}
        self.references = references
        differences = self.unit[:, None] - references
        self.s, self.d, self.d2 = (
            self.unit @ references.T,
            differences.norm(dim=2),
            differences.square().sum(2),
        )
        self.positives = [
            [j for j, other in enumerate(others) if other == label and (a, j) not in same_sample]
            for a, label in enumerate(self.labels)
        ]
        self.negatives = [[j for j, other in enumerate(others) if other != label] for label in self.labels]

    def mine(self, miner, positives=None):
        """The positive pairs, negative pairs and triplets that `miner` should choose."""
        s, d = self.s.tolist(), self.d.tolist()
        near, far, triplets = [], [], []
        for a, (ps, ns) in enumerate(zip(positives or self.positives, self.negatives, strict=True)):
            if isinstance(miner, mining.MultiSimilarityMiner):
                ps, ns = (
                    [p for p in ps if any(s[a][p] < s[a][n] + miner.epsilon for n in ns)],
                    [n for n in ns if any(s[a][n] > s[a][p] - miner.epsilon for p in ps)],
                )
            chosen = [(p, n) for p in ps for n in ns]
            if isinstance(miner, mining.SemiHardMiner):
                chosen = [(p, n) for p, n in chosen if d[a][p] < d[a][n] < d[a][p] + miner.margin]
            if isinstance(miner, mining.HardMiner):
                chosen = [(p, n) for p, n in chosen if d[a][n] < d[a][p]]
            if isinstance(miner, mining.HardestMiner) and chosen:
                chosen = [(max(ps, key=d[a].__getitem__), min(ns, key=d[a].__getitem__))]
            if isinstance(miner, mining.SemiHardMiner | mining.HardMiner | mining.HardestMiner):
                ps, ns = {p for p, _ in chosen}, {n for _, n in chosen}
            near += [(a, p) for p in ps]
            far += [(a, n) for n in ns]
            triplets += [(a, p, n) for p, n in chosen]
        return near, far, triplets


def memory_for(seed, labels):
    """Nine earlier embeddings, the first of them an older copy of the batch's first image."""
    embeddings, classes = sample(seed + 100, 9)
    classes[0] = labels[0]
    is_same_sample = torch.zeros(len(labels), 9, dtype=torch.bool)
    is_same_sample[0, 0] = True
    return batch_module.MemorySnapshot(
        embeddings / embeddings.norm(dim=1, keepdim=True), classes, is_same_sample
    )


def config_names(group):
    names = {path.stem for path in (CONFIGS / group).glob("*.yaml")}
    return sorted(name for name in names - {"auto", "none"} if not name.startswith("stochastic_class"))


def read_config(group, name, *overrides):
    with initialize_config_dir(str(CONFIGS), version_base="1.3"):
        return OmegaConf.to_container(compose(overrides=[f"+{group}={name}", *overrides])[group])


def build(config, num_classes=CLASSES, embedding_dim=8):
    sizes = {"num_classes": num_classes, "embedding_dim": embedding_dim}

    def arguments(node):
        return {
            key: arguments(value) if isinstance(value, dict) else sizes[key] if value == "auto" else value
            for key, value in node.items()
            if key not in ("default_miner", "search")
        }

    torch.manual_seed(0)
    return instantiate(arguments(config))


def search_corners(config):
    """The config with each tuned setting at each of its choices, or at both ends of its range."""
    for key, space in config.get("search", {}).items():
        for value in space if isinstance(space, list) else (space["low"], space["high"]):
            yield config | {key: value}
