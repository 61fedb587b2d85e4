import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog
from scipy.spatial.distance import cdist
from sklearn.datasets import load_breast_cancer, load_wine, make_classification
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from metriclab.errors import InputError
from metriclab.estimators import LMNN
from metriclab.estimators.lmnn import impostors
from metriclab.estimators.lmnn.objective import Objective
from metriclab.estimators.lmnn.targets import find_targets
from metriclab.estimators.workers import Workers


def table(rows=90, columns=5, classes=3, seed=0):
    return make_classification(
        rows, columns, n_informative=3, n_redundant=0, n_classes=classes, random_state=seed
    )


def plain_targets(X, y, k=3):
    distances = cdist(X, X, "sqeuclidean")
    return [
        [j for j in np.argsort(distances[i], kind="stable") if j != i and y[j] == y[i]][:k]
        for i in range(len(X))
    ]


def plain_cost_and_gradient(L, X, y, targets, mu=0.5):
    d = cdist(X @ L.T, X @ L.T, "sqeuclidean")
    cost, outer = 0.0, np.zeros((X.shape[1],) * 2)
    for i, own in enumerate(targets):
        for j in own:
            active = (y != y[i]) & (1 + d[i, j] > d[i])
            cost += (1 - mu) * d[i, j] + mu * (1 + d[i, j] - d[i, active]).sum()
            outer += (1 - mu + mu * active.sum()) * np.outer(X[i] - X[j], X[i] - X[j])
            outer -= mu * (X[i] - X[active]).T @ (X[i] - X[active])
    return cost, 2 * L @ outer


def plain_cost(model, X, y, targets=None):
    targets = targets or plain_targets(X, y, model.n_neighbors)
    return plain_cost_and_gradient(model.components_, X, y, targets, model.mu)[0]


def convex_lower_bound(X, y, mu):
    """The problem in M as a linear program, with a cut vᵀMv ≥ 0 for each negative eigenvector met."""
    width = X.shape[1]
    outer = np.einsum("ija,ijb->ijab", X[:, None] - X, X[:, None] - X).reshape(len(X), len(X), -1)
    pairs = [(i, j) for i, own in enumerate(plain_targets(X, y)) for j in own]
    gaps = np.concatenate([outer[i, j] - outer[i, y != y[i]] for i, j in pairs])
    pull = (1 - mu) * sum(outer[pair] for pair in pairs)
    cuts = [np.outer(axis, axis).ravel() for axis in np.eye(width)]
    for _ in range(200):
        # The dual has one equality for each entry of M, and M is their multipliers.
        dual = linprog(
            np.r_[-np.ones(len(gaps)), np.zeros(len(cuts))],
            A_eq=np.vstack([-gaps, cuts]).T,
            b_eq=pull,
            bounds=[(0, mu)] * len(gaps) + [(0, None)] * len(cuts),
        )
        M = -dual.eqlin.marginals.reshape(width, width)
        values, vectors = np.linalg.eigh(M + M.T)
        if values[0] > -1e-5 * values[-1]:
            return -dual.fun
        cuts.append(np.outer(vectors[:, 0], vectors[:, 0]).ravel())
    raise AssertionError("the cutting planes did not converge")


def knn_error(model, X, y, train):
    classifier = make_pipeline(model, KNeighborsClassifier(3)).fit(X[:train], y[:train])
    return 1 - classifier.score(X[train:], y[train:])


@parametrize_with_checks([LMNN()])
def test_follows_scikit_learn(estimator, check):
    check(estimator)


@pytest.mark.parametrize("mu", [0.2, 0.5, 1.0])
def test_cost_and_gradient_match_a_plain_loop(mu):
    rng = np.random.default_rng(0)
    y = np.repeat([0, 1, 2, 3, 4], [300, 1, 2, 3, 290])
    X, L = rng.normal(size=(len(y), 4)), rng.normal(size=(3, 4))
    class_ends = np.searchsorted(y, y, side="right")
    objective = Objective(find_targets(X, class_ends, 3, Workers(1)), class_ends, mu, Workers(1))
    points = X @ L.T
    at = objective.evaluate(points, objective.search(points, padding=0.1).collect(0, Workers(1)))

    cost, gradient = plain_cost_and_gradient(L, X, y, plain_targets(X, y), mu)
    assert at.cost == pytest.approx(cost, rel=1e-10)
    assert objective.exact_cost(points) == pytest.approx(cost, rel=1e-10)
    np.testing.assert_allclose(objective.gradient(at).T @ X, gradient, rtol=1e-5)


@pytest.mark.parametrize("settings", [{}, {"n_components": 2}, {"n_neighbors": 1, "mu": 0.8}, {"mu": 0}])
def test_reported_cost_is_that_of_the_map(settings):
    X, y = table()
    model = LMNN(**settings).fit(X, y)
    assert model.cost_ == pytest.approx(plain_cost(model, X, y), rel=1e-9)


@pytest.mark.parametrize(("seed", "mu"), [(0, 0.5), (1, 0.5), (2, 0.1), (3, 0.9)])
def test_reaches_the_convex_optimum(seed, mu):
    X, y = table(rows=36, columns=3, seed=seed)
    X *= [1, 30, 0.1]
    assert LMNN(mu=mu).fit(X, y).cost_ == pytest.approx(convex_lower_bound(X, y, mu), rel=1e-3)


@pytest.mark.parametrize("load", [load_wine, load_breast_cancer])
def test_defaults_converge_on_columns_of_very_different_scales(load):
    X, y = load(return_X_y=True)
    assert LMNN().fit(X, y).cost_ == pytest.approx(LMNN(max_iter=1000, tol=0).fit(X, y).cost_, rel=1e-3)


def test_more_iterations_cost_less():
    X, y = table(rows=300, columns=20)
    costs = [LMNN(max_iter=count).fit(X, y).cost_ for count in (0, 2, 6, 14, 50)]
    assert (np.diff(costs) < 0).all()


@pytest.mark.parametrize(
    ("rows", "columns", "width"), [(90, 5, None), (90, 5, 2), (40, 200, 3), (40, 200, 50)]
)
def test_map_reproduces_the_metric(rows, columns, width):
    X, y = table(rows, columns)
    model = LMNN(n_components=width).fit(X, y)
    mapped = model.transform(X)
    assert mapped.shape == (rows, width or columns)
    differences = X[:, None] - X
    expected = ((differences @ model.get_mahalanobis_matrix()) * differences).sum(axis=2)
    np.testing.assert_allclose(cdist(mapped, mapped, "sqeuclidean"), expected, atol=1e-8)


@pytest.mark.parametrize("factor", [1e-150, 1e-3, 7.0, 1e150])
def test_common_scale_changes_nothing_even_among_ties(factor):
    X, y = table(rows=200)
    X = X.round()
    model, scaled = LMNN(n_passes=2).fit(X, y), LMNN(n_passes=2).fit(X * factor, y)
    np.testing.assert_allclose(scaled.transform(X * factor), model.transform(X), atol=1e-6)


def test_ties_go_to_the_lower_row():
    X, y = table(rows=200)
    X = X.round()
    assert LMNN(max_iter=0).fit(X * 0.1 + 1000, y).targets_.tolist() == plain_targets(X, y)


def test_label_names_change_nothing():
    X, y = table()
    names = np.array(["z", "a", "m"])[y]
    np.testing.assert_array_equal(LMNN().fit(X, names).components_, LMNN().fit(X, y).components_)


@pytest.mark.parametrize(("rows", "columns"), [(3000, 8), (1200, 300)])
def test_threads_change_nothing(rows, columns):
    X, y = table(rows, columns)
    one, three = (LMNN(max_iter=4, n_passes=2, n_jobs=count).fit(X, y) for count in (1, 3))
    np.testing.assert_array_equal(one.components_, three.components_)


def test_small_classes_take_targets_only_from_their_own():
    X, _ = table(rows=16)
    y = np.array([0, 1, 1, 2, 2, 2] + [3] * 10)
    model = LMNN().fit(X, y)
    assert [[j for j in own if j >= 0] for own in model.targets_] == plain_targets(X, y)
    assert model.cost_ == pytest.approx(plain_cost(model, X, y))


def test_a_pass_takes_its_targets_from_the_one_before():
    X, y = table(rows=150, columns=10)
    first, second = LMNN().fit(X, y), LMNN(n_passes=2).fit(X, y)
    targets = plain_targets(first.transform(X), y)
    assert second.targets_.tolist() == targets != first.targets_.tolist()
    assert second.cost_ == pytest.approx(plain_cost(second, X, y, targets))
    assert second.cost_ < first.cost_


def test_too_many_impostors_are_sampled_and_the_cost_stays_exact(monkeypatch, capsys):
    X, y = table(rows=1000)
    whole = LMNN().fit(X, y)
    monkeypatch.setattr(impostors, "PAIRS_PER_ROW", 8)
    monkeypatch.setattr(impostors, "PAIRS_ALLOWANCE", 0)
    sampled = LMNN(random_state=0, verbose=True).fit(X, y)

    sizes = [int(line.split()[-1].replace(",", "")) for line in capsys.readouterr().err.splitlines()]
    assert 0 < max(sizes) <= 8 * 1024
    assert whole.cost_ < sampled.cost_ < 1.05 * whole.cost_
    assert sampled.cost_ == pytest.approx(plain_cost(sampled, X, y))
    np.testing.assert_array_equal(LMNN(random_state=0, n_jobs=2).fit(X, y).components_, sampled.components_)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda X, y: np.c_[X, np.full(len(X), 0.1)],
        lambda X, y: np.c_[X, X[:, 0]],
        lambda X, y: np.c_[X, y],
        lambda X, y: X + 1e4 * y[:, None],
        lambda X, y: X + 1e6,
        lambda X, y: np.repeat(X[:9], 10, axis=0),
        lambda X, y: np.ones_like(X),
    ],
    ids=["constant", "copied", "label", "far apart", "offset", "repeated rows", "all equal"],
)
def test_degenerate_columns_and_rows(spoil):
    X, y = table()
    X = spoil(X, y)
    model = LMNN().fit(X, y)
    assert np.isfinite(model.components_).all()
    assert model.cost_ == pytest.approx(plain_cost(model, X, y), rel=1e-5, abs=1e-6)
    assert model.cost_ <= LMNN(max_iter=0).fit(X, y).cost_


def test_leaves_its_input_alone_and_says_nothing(capsys):
    X, y = table()
    LMNN().fit(X, y)
    np.testing.assert_array_equal(X, table()[0])
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n_neighbors", 0),
        ("n_neighbors", 2.5),
        ("mu", 1.5),
        ("mu", float("nan")),
        ("n_components", 0),
        ("n_components", 6),
        ("max_iter", -1),
        ("n_passes", 0),
        ("tol", "small"),
        ("n_jobs", 0),
        ("n_passes", True),
        ("random_state", "seven"),
    ],
)
def test_refuses_bad_settings(name, value):
    with pytest.raises(InputError, match=f"{name} must be"):
        LMNN(**{name: value}).fit(*table())


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.zeros(90), "1 class"),
        (np.arange(90), "occurs once"),
        (np.linspace(0, 1, 90), "continuous"),
        (["a", "b", None] * 30, "several types, or has blanks"),
        (pd.Series(["a", "b", None] * 30, dtype="string"), "blank or NaN in row 2 "),
    ],
)
def test_refuses_labels_with_nothing_to_learn(y, message):
    with pytest.raises(InputError, match=message):
        LMNN().fit(table()[0], y)


def test_grid_search_beats_euclidean_on_wine():
    X, y = load_wine(return_X_y=True)
    pipeline = make_pipeline(LMNN(), KNeighborsClassifier(3))
    assert GridSearchCV(pipeline, {"lmnn__n_components": [2, None]}, cv=3).fit(X, y).best_score_ > 0.9
    assert GridSearchCV(pipeline, {"lmnn": ["passthrough"]}, cv=3).fit(X, y).best_score_ < 0.75


def test_lowers_the_error_on_letter(real_data):
    cells = np.loadtxt(real_data / "tables/letter.csv", dtype=str, delimiter=",", skiprows=1)
    X, y = cells[:16000, :-1].astype(float), cells[:16000, -1]
    models = ("passthrough", LMNN(), LMNN(n_passes=3))
    euclidean, one_pass, three_passes = (knn_error(model, X, y, train=13000) for model in models)
    assert three_passes < one_pass < 0.85 * euclidean
