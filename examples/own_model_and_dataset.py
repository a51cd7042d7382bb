"""Explain a plain PyTorch model on a torch Dataset, and read the descriptors lazily."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import eclad_rapids as eclad


def stripes_or_not(n_images: int) -> TensorDataset:
    images, labels = 0.2 * torch.randn(n_images, 3, 48, 48), torch.arange(n_images) % 2
    for image in images[labels == 1]:
        top, left = torch.randint(32, (2,))
        image[:, top : top + 16 : 4, left : left + 16] += 2
    return TensorDataset(images, labels)


def main() -> None:
    torch.manual_seed(0)
    dataset = stripes_or_not(40)
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 2)),
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    images, labels = dataset.tensors
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    run = eclad.extract(
        model,
        dataset,
        out="stores/stripes.zarr",
        layers=["1", "3"],
        n_concepts=4,
        descriptors="store",
        overwrite=True,
    )
    print(run.concepts[["importance", "evidence_for", "area[0]", "area[1]"]])

    # Eq. 4 for the last image. Only that image's descriptors are ever built.
    sensitivity = (run.lads()[-1] * run.gradients("1")[-1]).sum(axis=-1).compute()
    print("Most sensitive pixel:", divmod(int(sensitivity.argmax()), sensitivity.shape[1]))


if __name__ == "__main__":
    main()
