"""Train on class folders, extract the concepts, and locate them in a new image."""

from pathlib import Path

import eclad_rapids as eclad

OUT = Path("stores/from_a_folder")


def main() -> None:
    data = eclad.synthesize("AB", OUT / "data", per_class=60, size=64)
    weights = OUT / "weights.safetensors"
    eclad.train(
        "resnet10t", data, out=weights, from_scratch=True, size=64, epochs=10, overwrite=True
    )

    model = eclad.load_model(weights=weights)
    run = eclad.extract(model, data, out=OUT / "run.zarr", n_concepts=6, overwrite=True)
    print(run.concepts[["importance", "evidence_for", "area", "presence"]])
    print("Report:", eclad.write_report(run))

    unseen = eclad.synthesize("AB", OUT / "unseen", per_class=1, size=64, seed=1)
    for explanation in run.explain(model, unseen):
        present = explanation.importance[explanation.area > 0]
        strongest = present[explanation.predicted].idxmax()
        pixels = (explanation.labels == strongest).sum()
        print(f"{explanation.name}: {explanation.predicted}, by concept {strongest} ({pixels} px)")


# Workers on a node with several GPUs import this file again.
if __name__ == "__main__":
    main()
