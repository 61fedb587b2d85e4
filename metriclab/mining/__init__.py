"""Which pairs and triplets of a batch count."""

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
