import numpy as np
import pytest
import torch
from captum.concept import TCAV, Classifier, Concept
from scipy import stats
from sklearn.svm import SVC
from torch.utils.data import DataLoader

from eclad_rapids.methods.ace import tcav
from eclad_rapids.models.layer_choice import choose_layers
from eclad_rapids.models.network import Network
from eclad_rapids.models.tracing import trace
from eclad_rapids.sources.preprocessing import Preprocessing, normalise
from eclad_rapids.tasks.classification import CLASSIFIER
from eclad_rapids.tasks.head import Head
from tests.helpers import tiny_net


def two_sets(features, scale, gap, where="cpu"):
    rng = np.random.default_rng(0)
    points = (rng.normal(3, 1, (80, features)) + gap * (np.arange(80) < 40)[:, None]) * scale
    sets = (start + tcav.draw_sets(40, 30, 3, rng) for start in (0, 40))
    return torch.as_tensor(points, dtype=torch.float32, device=where), *sets


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("features", "scale", "gap"),
    [(3, 1, 1), (3, 0.01, 1), (20, 1, 0.3), (500, 0.1, 0.2), (500, 30, 2)],
)
def test_cavs_equal_a_support_vector_machines(features, scale, gap, where):
    points, concept, other = two_sets(features, scale, gap, where)
    cavs, host = tcav.train_cavs(points, concept, other), points.cpu().numpy()
    for vector, accuracy, mine, theirs in zip(
        cavs.vectors.cpu(), cavs.accuracy, concept, other, strict=True
    ):
        machine = SVC(kernel="linear", C=1 / (0.01 * 40), tol=1e-8)
        machine.fit(host[[*mine[:20], *theirs[:20]]], [1] * 20 + [0] * 20)
        assert vector.numpy() @ machine.coef_[0] / np.linalg.norm(machine.coef_) > 0.999
        assert accuracy == pytest.approx(
            machine.score(host[[*mine[20:], *theirs[20:]]], [1] * 10 + [0] * 10), abs=0.051
        )


def test_swapping_the_sets_gives_the_complement():
    points, concept, other = two_sets(20, 1, 0.3)
    gradients = torch.randn(50, 20, generator=torch.Generator().manual_seed(0))
    there, back = (
        tcav.train_cavs(points, *sets).vectors for sets in ((concept, other), (other, concept))
    )
    assert tcav.tcav_scores(gradients, there) + tcav.tcav_scores(gradients, back) == pytest.approx(
        1
    )


def test_a_zero_product_counts_as_a_half():
    gradients = torch.tensor([[1.0, 0], [2, 0], [-1, 0], [0, 0]])
    assert tcav.tcav_scores(gradients, torch.eye(2)).tolist() == [2.5 / 4, 0.5]


def test_the_t_test_with_and_without_variance():
    first, second = np.random.default_rng(0).random((2, 50))
    assert tcav.paired_p_value(first, second) == pytest.approx(
        stats.ttest_rel(first, second).pvalue
    )
    assert tcav.paired_p_value(np.ones(50), np.zeros(50)) == 0
    assert tcav.paired_p_value(np.ones(50), np.ones(50)) == 1


class GivenCav(Classifier):
    def __init__(self, vector):
        self.vector = vector

    def train_and_eval(self, dataloader, **kwargs):
        return {}

    def weights(self):
        return torch.stack([self.vector, -self.vector])

    def classes(self):
        return [0, 1]


@pytest.mark.parametrize("seed", range(3))
def test_given_the_same_cav_the_score_is_captums(tmp_path, seed):
    generator, model = torch.Generator().manual_seed(seed), tiny_net(3, activation=torch.nn.ReLU)
    preprocessing = Preprocessing((16, 16))
    pixels = torch.randint(256, (40, 16, 16, 3), generator=generator)
    vector = torch.randn(8, 8, 8, generator=generator)  # channel, y, x
    inputs = normalise(preprocessing, pixels).contiguous()
    concepts = [Concept(i, f"set{i}", DataLoader(inputs[:4], batch_size=4)) for i in (0, 1)]
    captum = TCAV(model, ["1"], classifier=GivenCav(vector.flatten()), save_path=str(tmp_path))
    expected = captum.interpret(inputs, [concepts], target=2)["0-1"]["1"]["sign_count"][0]

    layers = choose_layers(model, trace(model, preprocessing).layers, ["1"])
    network = Network(
        model.requires_grad_(False),
        layers,
        Head(CLASSIFIER, (0, 2)),
        preprocessing,
        "cpu",
    )
    ((gradients,),) = network.forward(
        pixels, differentiate=True, groups=np.tile([False, True], (40, 1))
    ).gradients
    (score,) = tcav.tcav_scores(gradients.flatten(1), vector.permute(1, 2, 0).reshape(1, -1))
    assert 0 < score < 1
    assert score == pytest.approx(expected.item())
