import pytest
import torch
from torch.nn.functional import normalize

from metriclab.models.embedder import Embedder
from metriclab.models.heads import LinearHead, WhiteningHead
from metriclab.models.pooling import SecondOrder, create_pooling
from metriclab.models.precision import compute_dtype


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def started(kind, features, labels):
    head = kind.create(features.shape[1])
    head.load_state_dict(next(kind.initial_states(head, features, labels))[1])
    return head


@pytest.mark.parametrize("kind", [LinearHead(), WhiteningHead()])
def test_with_lone_images_a_head_starts_with_the_cosines_of_the_centred_features(kind):
    features = torch.rand(50, 12)
    embeddings = started(kind, features, torch.arange(50))(features)
    centred = normalize(normalize(features) - normalize(features).mean(0))
    torch.testing.assert_close(embeddings @ embeddings.T, centred @ centred.T)


@pytest.mark.parametrize("dim", [6, 9])
def test_whitening_inverts_the_shrunk_within_class_covariance(dim):
    labels = torch.arange(200) % 10
    features = normalize(torch.randn(200, 6) @ torch.randn(6, 6) + torch.randn(10, 6)[labels])
    within = sum(features[labels == label].T.cov(correction=0) for label in range(10)) / 10
    expected = torch.linalg.inv(within + 0.1 * within.trace() / 6 * torch.eye(6))
    weight = started(WhiteningHead(dim=dim, shrinkage=0.1), features, labels).projection.weight
    metric = weight.T @ weight
    torch.testing.assert_close(metric / metric.trace(), expected / expected.trace())


def test_the_head_computes_in_float32_under_autocast():
    head, features = Embedder(None, LinearHead().create(16)), torch.randn(4, 16)
    with torch.autocast("cpu", torch.bfloat16):
        embeddings = head(features)
    assert torch.equal(embeddings, head(features))


@pytest.mark.parametrize(
    ("name", "expected"), [("avg", 1.5), ("max", 2.0), ("avg_max", 3.5), ("gem", 4.5 ** (1 / 3))]
)
def test_poolings_follow_their_formulas(name, expected):
    assert create_pooling(name, 1)(torch.tensor([[[1.0], [2.0]]])).item() == pytest.approx(expected)


def test_second_order_pooling_keeps_the_cosines_of_the_full_outer_products():
    features = torch.randn(12, 3, 6)
    full = normalize((features.mT @ features).flatten(1))
    rooted = SecondOrder(6)(features)
    compact = normalize(rooted * rooted.abs())
    torch.testing.assert_close(compact @ compact.T, full @ full.T, atol=0.08, rtol=0)


@pytest.mark.parametrize("name", ["avg", "max", "avg_max", "gem", "second_order"])
@pytest.mark.parametrize("scale", [1e-25, 1e20])
def test_embeddings_do_not_depend_on_the_features_scale(name, scale):
    features, pooling = torch.rand(3, 4, 8), create_pooling(name, 8)
    head = LinearHead().create(pooling(features).shape[1])
    torch.testing.assert_close(head(pooling(features * scale)), head(pooling(features)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["gem", "second_order"])
def test_dead_features_have_finite_gradients(name):
    features = torch.zeros(2, 4, 8, requires_grad=True)
    create_pooling(name, 8)(features).sum().backward()
    assert features.grad.isfinite().all()


@pytest.mark.parametrize(("native", "expected"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_cpu_gets_bf16_only_if_it_has_the_instructions(native, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert compute_dtype("auto", torch.device("cpu")) == expected
    assert compute_dtype(32, torch.device("cpu")) == torch.float32
