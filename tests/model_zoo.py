"""Segmenters and detectors of real libraries, made small, and how each library calls its own."""

import re
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers as hf
from torch import nn
from torchvision import models
from torchvision.transforms.functional import normalize, to_tensor

SIDE, N_CLASSES = 128, 3
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
STAGES = ["stage1", "stage2", "stage3", "stage4"]
FIXED = {"size": {"height": SIDE, "width": SIDE}}
KEPT = {"size": {"shortest_edge": SIDE, "longest_edge": 2 * SIDE}}


class Specimen(NamedTuple):
    task: str
    build: Callable
    encoder: str  # a pattern for the names of the modules that the library calls its encoder
    processor: Callable | None = None  # if it is Hugging Face's
    options: dict = {}  # noqa: RUF012

    def library_answer(self, model, picture):
        """Return a segmenter's (y, x) classes, or a detector's boxes, labels and scores."""
        size = (picture.height, picture.width)
        with torch.no_grad():
            if self.processor is not None:
                processor = self.processor()
                output = model(**processor(picture, return_tensors="pt"))
                if self.task == "detection":
                    return processor.post_process_object_detection(output, 0, [size])[0]
                return processor.post_process_semantic_segmentation(output)[0]
            if self.task == "detection":
                return model([to_tensor(picture)])[0]
            output = model(normalize(to_tensor(picture), MEAN, STD)[None])
        output = output["out"] if isinstance(output, dict) else output
        return (output if torch.is_tensor(output) else output[self.options.get("output", 0)])[
            0
        ].argmax(0)


def torchvision_segmenter(name, **options):
    options |= {"num_classes": N_CLASSES, "weights_backbone": None}
    return Specimen("segmentation", lambda: models.get_model(name, **options), "backbone")


def torchvision_detector(name, **options):
    options = {"num_classes": N_CLASSES, "weights_backbone": None} | options
    if "ssd" not in name:
        options |= {"min_size": SIDE, "max_size": 2 * SIDE}
    if "rcnn" in name:
        options |= {"rpn_post_nms_top_n_test": 20, "box_detections_per_img": 10}
    else:
        options |= {"score_thresh": 0.001, "detections_per_img": 10}
    return Specimen(
        "detection", lambda: models.get_model(name, **options), r"backbone(?!\.(fpn|extra))"
    )


def resnet(stages=STAGES):
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 16, 32, 32], "depths": [1] * 4}
    return hf.ResNetConfig(**sizes, out_features=stages)


def swin():
    return hf.SwinConfig(
        embed_dim=16, depths=[2] * 4, num_heads=[1] * 4, window_size=4, out_features=STAGES
    )


def hugging_face(task, kind, processor, size, encoder, backbone=None, **config):
    """`kind` is the name of the model's class, and `processor` the start of its processor's."""

    def build():
        model = getattr(hf, kind)
        inner = {} if backbone is None else {"backbone_config": backbone()}
        return model(model.config_class(num_labels=N_CLASSES, **inner, **config))

    return Specimen(task, build, encoder, lambda: getattr(hf, f"{processor}ImageProcessor")(**size))


def detr(kind, processor, size=KEPT, stages=STAGES[-1:], **config):
    layers = {
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_ffn_dim": 32,
        "decoder_ffn_dim": 32,
    }
    config = {"d_model": 32, "num_queries": 6} | layers | config
    return hugging_face(
        "detection",
        f"{kind}ForObjectDetection",
        processor,
        size,
        r".*backbone",
        lambda: resnet(stages),
        **config,
    )


def smp(name, encoder="resnet18", **options):
    def build():
        import segmentation_models_pytorch

        return getattr(segmentation_models_pytorch, name)(
            encoder_name=encoder, encoder_weights=None, classes=N_CLASSES, **options
        )

    return Specimen("segmentation", build, "encoder")


def monai(name, encoder, options=None, **arguments):
    def build():
        from monai.networks import nets

        return getattr(nets, name)(
            spatial_dims=2, in_channels=3, out_channels=N_CLASSES, **arguments
        )

    return Specimen("segmentation", build, encoder, options=options or {})


VIT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 6, "num_attention_heads": 2}
MASK_QUERIES = {"mask_feature_size": 32, "num_queries": 6}
REAL_TIME = {
    "encoder_in_channels": [16, 32, 32],
    "encoder_hidden_dim": 32,
    "decoder_in_channels": [32] * 3,
}
WIDTHS = (8, 8, 16, 16, 32)

ZOO = {
    "segformer": hugging_face(
        *("segmentation", "SegformerForSemanticSegmentation", "Segformer", FIXED, "segformer"),
        **{"hidden_sizes": [16] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4},
        decoder_hidden_size=16,
    ),
    "detr": detr("Detr", "Detr"),
    "lraspp": torchvision_segmenter("lraspp_mobilenet_v3_large"),
    "deeplabv3": torchvision_segmenter("deeplabv3_mobilenet_v3_large", aux_loss=True),
    "fcn": torchvision_segmenter("fcn_resnet50"),
    "faster r-cnn": torchvision_detector("fasterrcnn_mobilenet_v3_large_fpn"),
    "mask r-cnn": torchvision_detector("maskrcnn_resnet50_fpn"),
    "retinanet": torchvision_detector("retinanet_resnet50_fpn_v2"),
    "fcos": torchvision_detector("fcos_resnet50_fpn"),
    "ssdlite": torchvision_detector("ssdlite320_mobilenet_v3_large"),
    "conditional detr": detr("ConditionalDetr", "ConditionalDetr"),
    "deformable detr": detr(
        "DeformableDetr", "DeformableDetr", stages=STAGES[1:], decoder_layers=2
    ),
    "table transformer": detr("TableTransformer", "Detr"),
    "rt-detr": detr("RTDetr", "RTDetr", FIXED, STAGES[1:], **REAL_TIME),
    "yolos": hugging_face(
        *("detection", "YolosForObjectDetection", "Yolos", KEPT, r"vit\.(?!embeddings)"),
        **VIT,
        image_size=[SIDE, 2 * SIDE],
    ),
    "upernet": hugging_face(
        *("segmentation", "UperNetForSemanticSegmentation", "Segformer", FIXED, "backbone"),
        lambda: hf.ConvNextConfig(hidden_sizes=[16] * 4, depths=[1] * 4, out_features=STAGES),
        hidden_size=16,
        auxiliary_channels=8,
        auxiliary_in_channels=16,
    ),
    "beit": hugging_face(
        *("segmentation", "BeitForSemanticSegmentation", "Beit", FIXED | {"do_center_crop": False}),
        r"beit\.(?!embeddings)",
        **VIT,
        image_size=SIDE,
        out_indices=[2, 3, 4, 6],
        auxiliary_channels=8,
    ),
    "dpt": hugging_face(
        *("segmentation", "DPTForSemanticSegmentation", "DPT", FIXED, r"dpt\.(?!embeddings)"),
        **VIT,
        image_size=SIDE,
        backbone_out_indices=[1, 2, 3, 5],
        neck_hidden_sizes=[8] * 4,
        fusion_hidden_size=16,
    ),
    "mobilevit": hugging_face(
        *("segmentation", "MobileViTForSemanticSegmentation", "MobileViT"),
        *({"size": {"shortest_edge": SIDE}, "do_center_crop": False}, "mobilevit"),
        hidden_sizes=[16] * 3,
        aspp_out_channels=16,
        output_stride=16,
    ),
    "mask2former": hugging_face(
        *("segmentation", "Mask2FormerForUniversalSegmentation", "Mask2Former", KEPT),
        *(r".*pixel_level_module\.encoder", swin),
        **MASK_QUERIES,
        **dict.fromkeys(
            ["feature_size", "hidden_dim", "dim_feedforward", "encoder_feedforward_dim"], 32
        ),
        encoder_layers=1,
        decoder_layers=2,
    ),
    "maskformer": hugging_face(
        *("segmentation", "MaskFormerForInstanceSegmentation", "MaskFormer", KEPT),
        *(r".*pixel_level_module\.encoder", resnet),
        mask_feature_size=32,
        fpn_feature_size=32,
        decoder_config={"model_type": "detr", "d_model": 32, "decoder_layers": 1, "num_queries": 6},
    ),
    "smp u-net": smp("Unet", "efficientnet-b0"),
    "smp u-net++": smp("UnetPlusPlus", decoder_channels=WIDTHS[::-1]),
    "smp fpn": smp("FPN", aux_params={"classes": 2}),
    "smp pspnet": smp("PSPNet", encoder_depth=4),
    "smp deeplabv3+": smp("DeepLabV3Plus", "mobilenet_v2"),
    "smp linknet": smp("Linknet", activation="softmax2d"),
    "smp segformer": smp("Segformer", "mit_b0"),
    "monai u-net": monai(
        "UNet",
        r"model\.(1\.submodule\.)*(0|1\.submodule)\b",
        channels=WIDTHS,
        strides=[2] * 4,
        num_res_units=1,
    ),
    "monai basic u-net": monai("BasicUNet", "conv_0|down_", features=(*WIDTHS, 8)),
    "monai u-net++": monai(
        "BasicUNetPlusPlus",
        r"conv_\d_0",
        {"output": 3},
        features=(*WIDTHS, 8),
        deep_supervision=True,
    ),
    "monai dynunet": monai(
        *("DynUNet", r"input_block|downsamples|bottleneck"),
        kernel_size=[3] * 5,
        strides=[1, 2, 2, 2, 2],
        upsample_kernel_size=[2] * 4,
        filters=WIDTHS,
        deep_supervision=True,
    ),
    "monai segresnet": monai("SegResNet", "convInit|down_layers"),
    "monai attention u-net": monai(
        "AttentionUnet",
        r"model\.(0|1(\.submodule\.1)*\.submodule)",
        channels=WIDTHS,
        strides=[2] * 4,
    ),
}


def lively(specimen, inputs):
    """Build a model whose random weights let the image through, and give each class some of it."""
    torch.manual_seed(0)
    model = specimen.build()
    for name, part in model.named_modules():
        if isinstance(part, nn.Conv2d | nn.Linear) and (specimen.processor or "cls_" in name):
            part.reset_parameters()  # These libraries start too near to zero.
        if name.endswith("transformer_module.queries_embedder") and "2" not in type(model).__name__:
            nn.init.normal_(part.weight, std=30)  # Its queries would all find the same.
        if name.endswith("bbox_reg") and type(model).__name__ == "FCOS":
            part.bias.data += 2  # FCOS would give boxes of no size.
        if isinstance(part, nn.BatchNorm2d):
            part.momentum = 1
    model.eval()
    for part in model.modules():
        part.training = isinstance(part, nn.BatchNorm2d)
    with torch.no_grad():
        model(inputs)
        model.eval()
        for name, part in model.named_modules():
            is_last = getattr(part, "out_channels", 0) == N_CLASSES and type(part) is nn.Conv2d
            is_last = is_last and specimen.processor and part.bias is not None
            if is_last or re.search(
                r"class_predictor$|mask_projection$|mask_embedder\.2\.0$", name
            ):
                with part.register_forward_hook(_standardise):
                    model(inputs)
    return model


def _standardise(part, _inputs, output):
    values = (output.movedim(1, -1) if output.ndim == 4 else output).flatten(0, -2)
    scale = (3 if values.shape[1] <= N_CLASSES + 1 else 0.7) / values.std(dim=0)
    part.weight.mul_(scale.reshape(-1, *[1] * (part.weight.ndim - 1)))
    part.bias.sub_(values.mean(dim=0)).mul_(scale)
