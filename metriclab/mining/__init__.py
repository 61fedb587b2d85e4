"""Miners, which choose the pairs and triplets of a batch that a loss scores.

A miner is a function from a `Batch` to a `Selection`. In the formulas, s is the cosine of two embeddings and
d their Euclidean distance at unit length, from 0 to 2. An anchor a has positives p of its class and negatives
n of the other classes.
"""

from metriclab.mining.adapters import as_miner
from metriclab.mining.all import AllMiner
from metriclab.mining.batch import Batch
from metriclab.mining.check import check_miner
from metriclab.mining.distance_weighted import DistanceWeightedMiner
from metriclab.mining.hard import HardMiner
from metriclab.mining.hardest import HardestMiner
from metriclab.mining.memory import CrossBatchMemory
from metriclab.mining.multi_similarity import MultiSimilarityMiner
from metriclab.mining.pairs import Pairs
from metriclab.mining.random import RandomMiner
from metriclab.mining.selection import ChosenPairs, ChosenTriplets, Miner, Selection
from metriclab.mining.semi_hard import SemiHardMiner

__all__ = [
    "AllMiner",
    "Batch",
    "ChosenPairs",
    "ChosenTriplets",
    "CrossBatchMemory",
    "DistanceWeightedMiner",
    "HardMiner",
    "HardestMiner",
    "Miner",
    "MultiSimilarityMiner",
    "Pairs",
    "RandomMiner",
    "Selection",
    "SemiHardMiner",
    "as_miner",
    "check_miner",
]
