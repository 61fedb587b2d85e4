import json
import math

import numpy as np
import pytest
import torch

from metriclab import losses
from metriclab.errors import InputError
from metriclab.losses import caffe
from metriclab.mining import Batch
from tests.mining.reference import CLASSES, DIM, sample

LAYERS = {
    "SoftmaxWithLoss": caffe.softmax_loss,
    "MultinomialLogisticLoss": caffe.multinomial_logistic_loss,
    "InfogainLoss": caffe.infogain_loss,
    "SigmoidCrossEntropyLoss": caffe.sigmoid_cross_entropy_loss,
    "HingeLoss": caffe.hinge_loss,
    "EuclideanLoss": caffe.euclidean_loss,
    "ContrastiveLoss": caffe.contrastive_loss,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("number", range(25))
def test_matches_caffe(real_data, number, dtype):
    case = json.loads((real_data / "caffe_losses.jsonl").read_text().splitlines()[number])
    inputs = {
        name: torch.tensor(values, dtype=dtype, requires_grad=name in case["grads"])
        for name, values in case["inputs"].items()
    }
    loss = LAYERS[case["layer"]](*inputs.values(), **case["params"])
    loss.backward()
    assert loss.item() == pytest.approx(case["loss"], rel=1e-5)
    tolerance = 1e-3 if case["layer"] == "ContrastiveLoss" else 1e-5  # Caffe divides by d + 1e-4
    for name, wanted in case["grads"].items():
        torch.testing.assert_close(
            inputs[name].grad, torch.tensor(wanted, dtype=dtype), rtol=tolerance, atol=2e-6
        )


def test_the_floors_change_the_value_and_keep_the_gradient():
    logits = torch.tensor([[0.0, -200.0]], requires_grad=True)
    loss = caffe.infogain_loss(logits, torch.tensor([1]), torch.eye(2))
    assert loss.item() == pytest.approx(-math.log(1e-20))
    assert torch.autograd.grad(loss, logits)[0].tolist() == [[1, -1]]

    probabilities = torch.tensor([[1.0, 0.0]], requires_grad=True)
    loss = caffe.multinomial_logistic_loss(probabilities, torch.tensor([1]))
    assert loss.item() == pytest.approx(-math.log(1e-20))
    assert torch.autograd.grad(loss, probabilities)[0][0].tolist() == pytest.approx([0, -1e20])


def test_a_dissimilar_pair_at_distance_zero_has_no_gradient():
    a = torch.ones(1, 3, requires_grad=True)
    loss = caffe.contrastive_loss(a, torch.ones(1, 3), torch.tensor([0]))
    assert loss == 0.5
    assert not torch.autograd.grad(loss, a)[0].any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y: caffe.softmax_loss(x, y, normalization="VALIDD"), "Did you mean 'VALID'"),
        (lambda x, y: caffe.hinge_loss(x, y, norm="L3"), "L1, L2"),
        (lambda x, y: caffe.softmax_loss(x, y + 2), "Label 3"),
        (lambda x, y: caffe.softmax_loss(x, y - 100), "Label -100"),
        (lambda x, y: caffe.hinge_loss(x, y[:1]), "labels must have the shape"),
        (lambda x, y: caffe.infogain_loss(x, y, torch.eye(2)), "H must have the shape"),
        (lambda x, y: caffe.euclidean_loss(x, x[:1]), "b must have the shape"),
        (lambda x, y: caffe.sigmoid_cross_entropy_loss(x, x.T), "targets must have the shape"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call(torch.zeros(2, 3), torch.tensor([0, 1]))


def log_softmax(row):
    return row - row.exp().sum().log()


@pytest.mark.parametrize(
    ("make", "definition"),
    [
        (losses.CaffeSoftmaxLoss, lambda z, t: -t @ log_softmax(z)),
        (losses.CaffeMultinomialLogisticLoss, lambda z, t: -t @ log_softmax(z)),
        (losses.CaffeInfogainLoss, lambda z, t: -(0.9 * t + 0.1 / CLASSES) @ log_softmax(z)),
        (
            losses.CaffeSigmoidCrossEntropyLoss,
            lambda z, t: -(t @ z.sigmoid().log() + (1 - t) @ (-z).sigmoid().log()),
        ),
        (losses.CaffeHingeLoss, lambda z, t: (1 - (2 * t - 1) * z).relu().square().sum()),
    ],
)
def test_classifiers_match_loops(make, definition):
    embeddings, labels = sample(0)
    loss = make(CLASSES, DIM).double()
    inputs = [embeddings.requires_grad_(), loss.weight, loss.bias]
    wanted = sum(
        definition(loss.scale * loss.weight @ (x / x.norm()) + loss.bias, torch.eye(CLASSES).double()[label])
        for x, label in zip(embeddings, labels, strict=True)
    ) / len(labels)
    found = loss(embeddings, labels)
    torch.testing.assert_close(
        (found, *torch.autograd.grad(found, inputs)), (wanted, *torch.autograd.grad(wanted, inputs))
    )


def test_euclidean_pulls_to_the_class_centres():
    loss = losses.CaffeEuclideanLoss(2, 2)
    loss.weight.data = torch.tensor([[0.0, 0.0], [0.0, 3.0]])
    assert (
        loss.score(Batch(torch.tensor([[5.0, 0.0], [0.0, 2.0]]), torch.tensor([0, 1]))).total == (1 + 4) / 4
    )


@pytest.mark.parametrize(
    "text",
    [
        "1 0.25\n0 2\n",
        "1,0.25,\r\n0,2,",
        '\ufeff"1","0.25"\r\n\r\n"0","2"\r\n',
        "# gains\n1\t2.5e-1\n0  2\n",
        "1;0.25\n0;2\n;\n",
        None,
    ],
)
def test_the_infogain_matrix_is_read_as_people_save_it(tmp_path, text):
    path = tmp_path / ("H.npy" if text is None else "H.csv")
    if text is None:
        np.save(path, [[1, 0.25], [0, 2]])
    else:
        path.write_bytes(text.encode())
    loss, batch = losses.CaffeInfogainLoss(2, 4, matrix=str(path)), Batch(torch.eye(4), torch.arange(4) % 2)
    wanted = caffe.infogain_loss(loss.logits(batch), batch.labels, torch.tensor([[1, 0.25], [0, 2]]))
    torch.testing.assert_close(loss.score(batch).total, wanted)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "a,b\n1,0\n0,1",
        "1,0,0\n0,1,0",
        "1,0\n0",
        "1,nan\n0,1",
        "1,-1\n0,1",
        "1,,0\n0,,1",
        "0,5\t\n0,5\t1",
        None,
    ],
)
def test_a_bad_infogain_matrix_is_refused_with_its_name(tmp_path, text):
    if text is not None:
        (tmp_path / "H.csv").write_text(text)
    with pytest.raises(InputError, match=r"H\.csv"):
        losses.CaffeInfogainLoss(2, 4, matrix=tmp_path / "H.csv")
