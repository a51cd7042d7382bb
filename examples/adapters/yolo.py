"""Wraps a detector with YOLOv8's layout. Give it `--mean 0 --std 1`."""

import torch
from torchvision.ops import batched_nms, box_convert


class YoloAdapter(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        found = []
        for candidates in self.network(images)[0].transpose(1, 2):  # (candidate, 4 + class)
            candidates = candidates[candidates[:, 4:].amax(dim=1) > 0.05]
            boxes = box_convert(candidates[:, :4], "cxcywh", "xyxy")
            scores, labels = candidates[:, 4:].max(dim=1)
            kept = batched_nms(boxes.detach(), scores.detach(), labels, 0.6)
            found.append({"boxes": boxes[kept], "labels": labels[kept], "scores": scores[kept]})
        return found
