"""Time whole training steps, from files on disk, beside a pytorch-metric-learning (PML) loop.

    python scripts/benchmark_training.py FOLDER_OF_CLASSES [--size 128] [--batch 64] [--steps 20]

All sides fine-tune the same pretrained network with frozen BatchNorm and a linear head, on class-balanced
batches with random crops and flips, under the semi-hard triplet loss and AdamW. They run on a GPU if there
is one. Prints a Markdown table.
"""

import argparse
import statistics
import tempfile
import time
from functools import partial
from itertools import pairwise

import timm
import torch
from pytorch_metric_learning import losses, miners, samplers
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from metriclab.console import console
from metriclab.experiments.config import compose_config
from metriclab.experiments.run import run_experiment
from metriclab.models.precision import compute_dtype
from metriclab.training.settings import TrainerSettings

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
LAP = 10 if DEVICE.type == "cuda" else 5  # steps between readings of the clock; each has whole refreshes


def ours(miner: str, options: argparse.Namespace) -> list[float]:
    """The clock after each lap, through the very function that `metriclab train` calls."""
    clock = []
    settings = {
        "data": "folder",
        "data.root": options.root,
        "data.image_size": options.size,
        "data.val_fraction": 0,
        "data.test_fraction": 0.5,
        "score_test": "false",
        "backbone": "timm",
        "backbone.name": options.backbone,
        "head.fit_images": 0,
        "miner": miner,
        "batch_size": options.batch,
        "trainer.max_steps": LAP + options.steps,
        "trainer.val_every": LAP + options.steps,
        "trainer.log_every": LAP,
        "trainer.checkpoint_minutes": 1000,
    }
    with tempfile.TemporaryDirectory() as folder:
        config = compose_config([f"{key}={value}" for key, value in (settings | {"run_dir": folder}).items()])
        run_experiment(config, [lambda row: clock.append(time.perf_counter())])
    return clock


def peer(tuned: bool, options: argparse.Namespace) -> list[float]:
    crop = transforms.RandomResizedCrop(options.size, scale=(0.8, 1))
    normalise = transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    steps = [crop, transforms.RandomHorizontalFlip(), transforms.ToTensor(), normalise]
    images = datasets.ImageFolder(options.root, transforms.Compose(steps))
    length = (LAP + options.steps) * options.batch
    sampler = samplers.MPerClassSampler(images.targets, 4, options.batch, length_before_new_iter=length)
    workers, on_gpu = TrainerSettings().loader_workers, DEVICE.type == "cuda"
    loader = DataLoader(images, options.batch, sampler=sampler, num_workers=workers, pin_memory=on_gpu)

    trunk = timm.create_model(options.backbone, pretrained=True, num_classes=0)
    layout = torch.channels_last if tuned else torch.contiguous_format
    model = nn.Sequential(trunk, nn.Linear(trunk.num_features, min(trunk.num_features, 512)))
    model.to(DEVICE, memory_format=layout)
    for part in model.modules():
        if isinstance(part, nn.BatchNorm2d):
            part.eval().requires_grad_(False)
    optimizer = torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], 5e-5, fused=tuned or None
    )
    loss, miner = losses.TripletMarginLoss(0.1), miners.TripletMarginMiner(0.05, "semihard")
    dtype = compute_dtype("auto" if tuned else 32, DEVICE)

    clock = [time.perf_counter()]
    for step, (batch, labels) in enumerate(loader, 1):
        with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
            embeddings = model(batch.to(DEVICE, memory_format=layout, non_blocking=True))
        embeddings, labels = embeddings.float(), labels.to(DEVICE)
        value = loss(embeddings, labels, miner(embeddings, labels))
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        if step % LAP == 0:
            value.item()
            clock.append(time.perf_counter())
    return clock


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("root")
    parser.add_argument("--backbone", default="resnet18.tv_in1k")
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--steps", type=int, default=20, help="timed, after one lap of warm-up")
    options = parser.parse_args()
    console.quiet = True
    sides = {
        "PML, usual float32 loop": partial(peer, False),
        "PML, with our precision, channels-last and fused AdamW": partial(peer, True),
        "metriclab, `semi_hard`": partial(ours, "semi_hard"),
        "metriclab, `stochastic_class`": partial(ours, "stochastic_class"),
    }
    hardware = (
        torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    )
    print(f"{options.backbone}, {options.size} px, batch {options.batch}; {hardware}\n")
    print(
        "| | ms a step | Images a second | Against the first | Start and first lap, s |\n|---|" + "--:|" * 4
    )
    usual = None
    for name, side in sides.items():
        clock = side(options)
        first, *laps = (after - before for before, after in pairwise(clock))
        step = statistics.median(laps) / LAP
        spread = statistics.median(abs(lap / LAP - step) for lap in laps) / step
        usual = usual or step
        cells = (
            name,
            f"{step * 1e3:,.1f} ±{spread:.0%}",
            f"{options.batch / step:,.0f}",
            f"{usual / step:.2f}×",
        )
        print("|", " | ".join(cells), f"| {first:.1f} |", flush=True)


if __name__ == "__main__":
    main()
