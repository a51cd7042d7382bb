"""A model's own preprocessing is applied once, and two guards notice if it is not."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch import nn
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOSHead
from torchvision.transforms.functional import to_tensor

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.models.behaviour import layers_to_choose_from
from eclad_rapids.models.centres import receptive_centres
from eclad_rapids.models.image_processors import with_proportions
from eclad_rapids.models.layer_choice import choose_layers
from eclad_rapids.models.layers import Layer
from eclad_rapids.models.loading import preprocessing_of
from eclad_rapids.models.moved_patch import layers_in_place
from eclad_rapids.models.spatial_outputs import read_detections
from eclad_rapids.models.tracing import model_input, trace
from eclad_rapids.options.checks import CheckOptions
from eclad_rapids.pipeline.inputs import open_inputs
from eclad_rapids.sources.preprocessing import Preprocessing, resize_tensors
from tests.helpers import Wrapped, opened_inputs, tiny_net
from tests.model_zoo import ZOO, lively

PLACES = np.array([(0.8, 0.8), (0.85, 0.3), (0.3, 0.6)])


@torch.no_grad()
def red_finder():
    """An FCOS that works at 160 to 270 pixels, and has a box wherever a cell is red."""
    stages = [nn.Sequential(nn.Conv2d(a, 2, 2, 2), nn.ReLU()) for a in (3, 2, 2)]
    backbone, head = nn.Sequential(*stages), FCOSHead(2, 1, 2, num_convs=0)
    for parameter in (*backbone.parameters(), *head.parameters()):
        parameter.fill_(1 / 8 if parameter.ndim > 1 else 0)
    stages[0][0].weight[:] = torch.tensor([1.0, -1.0, 0.0])[:, None, None] / 16
    head.classification_head.cls_logits.weight[:] = 0
    head.classification_head.cls_logits.weight[1, :, 1, 1] = 2
    head.classification_head.cls_logits.bias[:] = -3.5
    head.regression_head.bbox_reg.bias[:], head.regression_head.bbox_ctrness.bias[:] = 1, 9
    head.regression_head.bbox_reg.weight[:], backbone.out_channels = 0, 2
    options = {"min_size": 160, "max_size": 270, "detections_per_img": 5}
    return FCOS(
        backbone, 2, anchor_generator=AnchorGenerator(((8,),), ((1.0,),)), head=head, **options
    ).eval()


def write_spots(folder, shapes):
    """Grey pictures with a red square, whose centre is at its share in `PLACES`."""
    folder.mkdir()
    for number, (height, width) in enumerate(shapes):
        pixels, half = np.full((height, width, 3), 90, np.uint8), min(height, width) // 12
        y, x = (PLACES[number] * (height, width)).astype(int)
        pixels[y - half : y + half, x - half : x + half] = (240, 20, 20)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return folder


def explained(model, data, **options):
    options |= {"method": "evidence", "test_concepts": False, "class_map": {"red": 1}}
    return eclad.extract(model, data, out=data.with_suffix(".zarr"), device="cpu", **options)


@pytest.mark.parametrize(
    "shapes", [[(180, 320)] * 3, [(90, 300)] * 3, [(180, 240), (240, 180), (100, 100)]], ids=str
)
@pytest.mark.parametrize("is_wrapped", [True, False])
@pytest.mark.slow_after(3)
def test_a_detector_gives_its_own_scores_and_the_evidence_is_in_place(tmp_path, shapes, is_wrapped):
    detector, data = red_finder(), write_spots(tmp_path / "spots", shapes)
    model = Wrapped(lambda net, x: net(list(x)), detector) if is_wrapped else detector
    run = explained(model, data)
    with torch.no_grad():
        own = [
            detector([to_tensor(Image.open(file))])[0]["scores"][0]
            for file in sorted(data.iterdir())
        ]
    np.testing.assert_allclose(run.images["probability[red]"], own, atol=0.01)
    assert not any("own library" in warning for warning in run.warnings)
    places = PLACES * shapes / run.read("image_window")[:, 2:]
    for evidence, place in zip(run.read("evidence"), places, strict=True):
        pixels = np.indices(evidence.shape).reshape(2, -1) + 0.5
        centre = np.average(pixels, axis=1, weights=evidence.ravel())
        np.testing.assert_allclose(centre, place * evidence.shape, atol=4)  # half a cell
    assert len(run.explain(model, data)) == len(shapes)


def test_a_second_normalisation_is_noticed(tmp_path):
    run = explained(
        red_finder(),
        write_spots(tmp_path / "spots", [(160, 160)] * 2),
        mean=(0.2, 0.6, 0.4),
        std=0.3,
    )
    assert any("its own library calls it" in warning for warning in run.warnings)


def test_the_device_pads_as_the_host_does():
    used = Preprocessing((32, 32), fit=(16, 32), fill=(1, 2, 3))
    pixels = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8)
    on_host = used.resize(Image.fromarray(pixels))
    assert (on_host[:16, :24] == pixels).all() and (on_host[16:] == (1, 2, 3)).all()
    np.testing.assert_array_equal(
        resize_tensors(used, [torch.tensor(pixels).permute(2, 0, 1)])[0], on_host
    )


MEAN, STD = torch.tensor([0.5, 0.4, 0.3])[:, None, None], 0.25


@pytest.mark.parametrize(
    ("first", "white"),
    [
        (lambda x: (x - MEAN) / STD, 1),
        (lambda x: 255 * x.flip(1) - 110, 1),
        (lambda x: (x / 255 - MEAN) / STD, 255),
        (lambda x: x / 255, 255),
        (lambda x: x, None),
        (lambda x: x * STD + MEAN, None),
    ],
)
def test_a_model_that_normalises_gets_plain_pixels(first, white):
    used = preprocessing_of(Wrapped(lambda net, x: net(first(x))))
    expected = (
        Preprocessing() if white is None else Preprocessing().overridden(mean=0, std=1 / white)
    )
    assert used == expected


def test_a_wrapper_keeps_the_processor_of_the_model_that_it_feeds(tmp_path):
    ZOO["segformer"].build().save_pretrained(tmp_path)
    transformers.SegformerImageProcessor(size=96, image_mean=0.25).save_pretrained(tmp_path)
    inner = eclad.load_model(str(tmp_path))
    used = preprocessing_of(Wrapped(lambda net, x: net(pixel_values=x).logits, inner))
    assert (used.size, used.mean[0]) == ((96, 96), pytest.approx(0.25))
    assert preprocessing_of(Wrapped(lambda net, x: net(2 * x - 1).logits, inner)).mean == (0, 0, 0)


def test_a_layer_whose_tokens_are_out_of_order_is_refused():
    class Tokens(nn.Module):
        def __init__(self, order):
            super().__init__()
            self.order, self.patches, self.block = order, nn.Conv2d(3, 8, 4, 4), nn.Linear(8, 8)

        def forward(self, inputs):
            return self.block(self.order(self.patches(inputs)).flatten(2).mT).mean(dim=1)

    used = Preprocessing((64, 64))
    in_rows, in_columns = Tokens(lambda x: x), Tokens(lambda x: x.mT)
    layers_in_place(in_rows, used, trace(in_rows, used).layers, None)
    with pytest.raises(InputError, match="showed elsewhere in block"):
        layers_in_place(in_columns, used, trace(in_columns, used).layers, None)


def test_paddings_are_no_stages_and_move_the_cells(patches):
    blocks = [
        nn.Sequential(nn.ZeroPad2d((1, 2, 1, 2)), nn.Conv2d(4 if k else 3, 4, 5, 2), nn.Tanh())
        for k in range(4)
    ]
    model = nn.Sequential(*blocks, *tiny_net()[-3:-1], nn.Linear(4, 2))
    inputs = opened_inputs(model, patches)
    layers = choose_layers(model, layers_to_choose_from(inputs.trace))
    assert [layer.name for layer in layers] == ["0", "1", "2", "3"]
    centres = receptive_centres(model, inputs.images.preprocessing, layers)
    assert centres == tuple((2**k - 0.5,) * 2 + (2**k,) * 2 for k in (1, 2, 3, 4))


def test_detr_is_told_what_is_padding(tmp_path):
    specimen, data = ZOO["detr"], write_spots(tmp_path / "spots", [(128, 256), (192, 128)])
    (model := lively(specimen, torch.randn(2, 3, 128, 128))).save_pretrained(tmp_path)
    specimen.processor().save_pretrained(tmp_path)
    options = CheckOptions(str(tmp_path), data, class_map={"thing": 0})
    inputs = open_inputs(options.model, None, data, options, asked=options)
    used = inputs.images.preprocessing
    assert used.size == (192, 256)
    for index, file in enumerate(sorted(data.iterdir())):
        pixels = model_input(model, used, inputs.images.read(index).pixels[None])
        theirs = specimen.library_answer(model, Image.open(file))["boxes"]
        ours = read_detections(inputs.trace.logit_location, inputs.module(pixels), used.size)
        np.testing.assert_allclose(ours[0, :, :4] * torch.tensor([256, 192] * 2), theirs, atol=4)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"do_resize": False}, (100, 100)),
        (
            {
                "size": {"max_height": 192, "max_width": 192},
                "pad_size": {"height": 192, "width": 192},
            },
            (192, 192),
        ),
    ],
)
def test_a_shape_that_the_sample_lacks_is_scaled_by_the_processors_rule(
    tmp_path, settings, expected
):
    transformers.DetrImageProcessor(**settings).save_pretrained(tmp_path)
    (model := ZOO["detr"].build()).config.name_or_path = str(tmp_path)
    used = with_proportions(model, Preprocessing(), lambda: [(128, 256)])
    assert used.framing((100, 100))[0] == expected


def test_a_wrapper_may_take_pixels_up_to_255(tmp_path):
    data = write_spots(tmp_path / "spots", [(160, 160)] * 2)
    run = explained(Wrapped(lambda net, x: net(x / 255), red_finder()), data)
    assert run.images["probability[red]"].min() > 0.7 and not run.warnings


def test_a_patch_shows_which_of_three_equal_axes_holds_the_channels():
    model, used = nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.Flatten()), Preprocessing((64, 64))
    (layer,) = layers_in_place(model, used, [Layer("0", "0", 1, "NHWC", 16, 16, 16)], None)
    assert layer.layout == "NCHW"
