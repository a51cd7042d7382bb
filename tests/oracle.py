"""Equations 1 to 7 of the ECLAD paper, transcribed literally on dense tensors.

This is the reference for every fast path and the benchmark's baseline, so it must import nothing
from the package. Activations and gradients are lists of (image, channel, y, x) tensors.
"""

import torch


def descriptors(maps, size, mode="bilinear", align_corners=False):
    """Eq. 1: (image, y, x, channel)."""
    corners = None if mode == "nearest" else align_corners
    upscaled = [
        torch.nn.functional.interpolate(m, size, mode=mode, align_corners=corners) for m in maps
    ]
    return torch.cat([m.permute(0, 2, 3, 1) for m in upscaled], dim=3)


def nearest_centroid(lads, centroids):
    """Eq. 2: (image, y, x)."""
    return torch.cdist(lads.flatten(0, 2), centroids).argmin(dim=1).view(lads.shape[:3])


def example(image, mask, attenuation):
    """Eq. 3, for a (y, x, colour) image."""
    return (1 - attenuation) * mask[..., None] * image + attenuation * image


def sensitivities(lads, gradients):
    """Eq. 4: (image, y, x)."""
    return torch.linalg.vecdot(lads, gradients)


def contrastive_sensitivity(labels, sensitivity_by_class, classes, n_concepts):
    """Eq. 5 and 6: (concept, class). `classes` has each image's, or is boolean (image, class)."""

    def mean(values):
        return values.double().mean().item() if values.numel() else 0.0

    result = torch.zeros(n_concepts, len(sensitivity_by_class), dtype=torch.float64)
    for k, sensitivity in enumerate(sensitivity_by_class):
        in_class = (classes == k if classes.ndim == 1 else classes[:, k])[:, None, None]
        for j in range(n_concepts):
            mask = labels == j
            result[j, k] = mean(sensitivity[mask & in_class]) - mean(sensitivity[mask & ~in_class])
    return result


def relative_importance(contrastive):
    """Eq. 7: (concept,)."""
    strongest = torch.stack([row[row.abs().argmax()] for row in contrastive])
    return strongest / contrastive.abs().max() if contrastive.any() else strongest


def run_network(model, inputs, layers, outputs=(), log_prob=False, to_nchw=lambda t: t):
    """The layers' activations, and their gradients for each of `outputs`."""
    seen = {}

    def keep(name):
        def hook(_module, _inputs, whole):
            output = getattr(whole, "last_hidden_state", whole)
            seen[name] = output.requires_grad_() if len(outputs) else output
            return output.clone() if output is whole else whole

        return hook

    hooks = [model.get_submodule(name).register_forward_hook(keep(name)) for name in layers]
    with torch.set_grad_enabled(len(outputs) > 0):
        scores = model(inputs)
    for hook in hooks:
        hook.remove()
    scores = getattr(scores, "logits", scores)
    scores = scores.log_softmax(dim=1) if log_prob else scores
    maps = [seen[name] for name in layers]
    gradients = [torch.autograd.grad(scores[:, k].sum(), maps, retain_graph=True) for k in outputs]
    return [to_nchw(m.detach()) for m in maps], [[to_nchw(g) for g in gs] for gs in gradients]
