"""New processes that do no work."""

import pytorch_metric_learning

from ..harness import Bench, command


def run(bench: Bench) -> None:
    imports = f"from {pytorch_metric_learning.__name__} import losses, miners"
    peer = {"PML, importing its losses and miners": command("-c", imports)}
    bench.compare("`metriclab --help`", command("-m", "metriclab", "--help"), peer, None, limit=2)
    ours = command("-c", "from metriclab import losses, mining")
    bench.compare("Importing the losses and miners", ours, peer, None, turns=2, limit=10)
