"""What a peer's user would write. Each function has its own imports, so a script pays for no others."""

import sys
import time
import types
from collections.abc import Callable
from typing import Any

import numpy as np

WAYS = {"PML, usual": False, "PML, tuned": True}


def evaluate(search: str, device: str, *data: Any) -> list[float]:
    """Only the three shared metrics, with the shortest lists that they allow, and no clustering."""
    import faiss
    import torch
    from pytorch_metric_learning.distances import DotProductSimilarity
    from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
    from pytorch_metric_learning.utils.inference import CustomKNN, FaissKNN

    if isinstance(data[0], str):
        data = tuple(np.load(path)[key] for path in data for key in ("embeddings", "labels"))
    knn = FaissKNN(index_init_fn=faiss.IndexFlatIP)
    if search == "torch":
        knn = CustomKNN(DotProductSimilarity(normalize_embeddings=False), batch_size=1024)
    names = "precision_at_1", "r_precision", "mean_average_precision_at_r"
    calculator = AccuracyCalculator(names, k="max_bin_count", device=torch.device(device), knn_func=knn)
    scores = calculator.get_accuracy(*data)
    return [scores[name] for name in names]


def network(name: str, size: int, weights: str | None = None) -> tuple[Any, Callable]:
    """A timm model, and the transform that squashes a photo for it."""
    import timm
    from torchvision import transforms

    options = {"img_size": size} if name.startswith("vit") else {}
    trunk = timm.create_model(name, not weights, checkpoint_path=weights, num_classes=0, **options)
    config = trunk.pretrained_cfg
    resize = transforms.Resize((size, size), transforms.InterpolationMode(config["interpolation"]))
    normalize = transforms.Normalize(config["mean"], config["std"])
    return trunk, transforms.Compose([resize, transforms.ToTensor(), normalize])


def embedder(name: str, size: int, weights: str, tuned: bool = True) -> Callable[[str], np.ndarray]:
    import torch
    from pytorch_metric_learning.utils.inference import InferenceModel
    from torchvision.datasets import ImageFolder

    trunk, transform = network(name, size, weights)
    trunk.to(memory_format=torch.channels_last if tuned else torch.contiguous_format)
    run = InferenceModel(trunk, data_device="cpu").get_embeddings_from_tensor_or_dataset
    batch = 64 if not tuned else 8 if size > 128 else 32
    return lambda folder: run(ImageFolder(folder, transform), batch).numpy()


def embed(model: list, folder: str, output: str) -> str:
    np.save(output, embedder(*model)(folder))
    return output


def search(model: list, folder: str, index: str) -> list[float]:
    import faiss

    return faiss.read_index(index, faiss.IO_FLAG_MMAP).search(embedder(*model)(folder), 10)[0][0].tolist()


def train(
    name: str, size: int, folder: str, batches: list, tuned: bool, bf16: bool, workers: int, lap: int
) -> tuple[list[tuple[float, float]], list[float]]:
    """The loss and the clock after each `lap` steps, and how long each step waited for its batch."""
    import torch
    from pytorch_metric_learning import losses, miners
    from torchvision.datasets import ImageFolder

    trunk, transform = network(name, size)
    head = torch.nn.Linear(trunk.num_features, trunk.num_features)
    torch.nn.init.orthogonal_(head.weight)  # any rotation gives the same first loss
    torch.nn.init.zeros_(head.bias)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layout = torch.channels_last if tuned else torch.contiguous_format
    model = torch.nn.Sequential(trunk, head).to(device, memory_format=layout)
    for part in model.modules():
        if isinstance(part, torch.nn.BatchNorm2d):
            part.eval().requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=tuned or None)
    loss, miner = losses.TripletMarginLoss(0.1), miners.TripletMarginMiner(0.1, "semihard")
    options = {"batch_sampler": batches, "num_workers": workers, "pin_memory": device == "cuda"}
    loader = torch.utils.data.DataLoader(ImageFolder(folder, transform), **options)

    log, waits = [], []
    for step, (images, labels) in enumerate(watched(loader, waits), 1):
        with torch.autocast(device, torch.bfloat16, enabled=bf16):
            embeddings = model(images.to(device, memory_format=layout, non_blocking=True)).float()
        labels = labels.to(device, non_blocking=True)
        value = loss(embeddings, labels, miner(embeddings, labels))
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        if step % lap == 0:
            log.append((value.item(), time.perf_counter()))
    return log, waits


def fine_tune(
    name: str, size: int, files: list[str], labels: Any, lr: float, seconds: float, bf16: bool
) -> tuple[Callable[[list[str]], np.ndarray], int]:
    """The usual recipe: the whole network and a random head, with a cosine schedule that fits the time."""
    import torch
    from PIL import Image
    from pytorch_metric_learning import losses, samplers
    from torchvision import transforms

    began = time.perf_counter()
    torch.manual_seed(0)
    np.random.seed(0)  # the sampler draws from it
    trunk, plain = network(name, size)
    varied = transforms.Compose(
        [transforms.RandomResizedCrop(size, (0.8, 1)), transforms.RandomHorizontalFlip(), plain]
    )
    head = torch.nn.Linear(width := trunk.num_features, width)
    model, criterion = torch.nn.Sequential(trunk, head), losses.MultiSimilarityLoss(2, 10, 0.5)
    peaks = {trunk: lr, head: 10 * lr}
    groups = [{"params": list(part.parameters()), "peak": peak} for part, peak in peaks.items()]
    optimizer = torch.optim.AdamW(groups, fused=True)

    def batch(paths: list[str], transform: Callable) -> Any:
        return torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])

    order = np.reshape(list(samplers.MPerClassSampler(labels, 4, 32, 10**5)), (-1, 32))
    steps = 0
    while (done := (time.perf_counter() - began) / seconds) < 1:
        rows, steps = order[steps], steps + 1
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * min(20 * done, (1 + np.cos(np.pi * done)) / 2)
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            embeddings = model(batch([files[row] for row in rows], varied)).float()
        optimizer.zero_grad()
        criterion(embeddings, torch.as_tensor(labels[rows])).backward()
        optimizer.step()

    @torch.no_grad()
    @torch.autocast("cpu", torch.bfloat16, enabled=bf16)
    def embed(paths: list[str]) -> np.ndarray:
        parts = [model.eval()(batch(paths[at : at + 16], plain)) for at in range(0, len(paths), 16)]
        return torch.cat(parts).float().numpy()

    return embed, steps


def watched(batches: Any, waits: list[float]) -> Any:
    asked = time.perf_counter()
    for batch in batches:
        waits.append(time.perf_counter() - asked)
        yield batch
        asked = time.perf_counter()


def lmnn(solver: str, table: str) -> tuple[list, float]:
    """The learned map, and the seconds of the fit alone."""
    X, y = (np.load(table)[key] for key in ("X", "y"))
    if solver == "mlpack":
        import mlpack

        start = time.perf_counter()
        matrix = mlpack.lmnn(input_=X, labels=y, k=3, optimizer="lbfgs", max_iterations=50, seed=1)["output"]
    else:
        # Imported for a tuner that is not used here, and no longer installable.
        sys.modules["GPyOpt"] = sys.modules["GPyOpt.methods"] = types.SimpleNamespace(BayesianOptimization=0)
        from pylmnn import LargeMarginNearestNeighbor

        start = time.perf_counter()
        matrix = LargeMarginNearestNeighbor(3, max_iter=50, random_state=0, n_jobs=-1).fit(X, y).components_
    return matrix.tolist(), time.perf_counter() - start


def forest(train: str, test: str) -> float:
    from sklearn.ensemble import ExtraTreesClassifier

    train, test = np.load(train), np.load(test)
    model = ExtraTreesClassifier(max_depth=25, n_jobs=-1, random_state=0).fit(train["X"], train["y"])
    return 100 * (1 - model.score(test["X"], test["y"]))
