"""`eclad extract` and `eclad explain`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import eclad_rapids as eclad
from eclad_rapids._terminal import printable
from eclad_rapids.cli import options
from eclad_rapids.cli.describing import describe_run
from eclad_rapids.cli.running import Outcome
from eclad_rapids.errors import some_of


def extract(
    data: options.Data,
    model: options.Model = None,
    weights: options.Weights = None,
    out: Annotated[Path | None, Option(help="The store. Default: stores/<DATA>.zarr.")] = None,
    method: Annotated[str, Option(help="eclad, ace or conceptshap.")] = "eclad",
    layers: Annotated[
        str | None, Option(help="Names from `eclad layers`, with commas between.")
    ] = None,
    n_concepts: Annotated[
        int | None, Option(help="Default: 10, or for ACE 25 clusters per class.")
    ] = None,
    max_per_class: options.MaxPerClass = None,
    class_map: options.ClassMap = None,
    pattern: options.Pattern = None,
    skip_unreadable: options.SkipUnreadable = False,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    intensity_range: options.IntensityRange = None,
    crop: options.Crop = None,
    interpolation: options.Interpolation = None,
    upsample: Annotated[str, Option(help="nearest, bilinear or bicubic.")] = "bilinear",
    align_corners: Annotated[
        bool, Option("--align-corners", help="Upsample with the corners aligned.")
    ] = False,
    target: options.Target = "logit",
    standardize: Annotated[
        bool, Option("--standardize", help="Give each channel unit variance for clustering.")
    ] = False,
    focus: Annotated[
        bool, Option("--focus", help="Look for small things, such as defects, by the fine layers.")
    ] = False,
    clusterer: Annotated[str, Option(help="kmeans, or the paper's minibatch.")] = "kmeans",
    max_passes: Annotated[int, Option(help="The most k-means passes over every pixel.")] = 5,
    descriptors: Annotated[
        str, Option(help="store LADs and gradients, or recompute them and save the disk.")
    ] = "store",
    scoring: Annotated[
        str, Option(help="backward (a pass per class), forward (a pass per concept) or auto.")
    ] = "auto",
    precision: Annotated[
        str, Option(help="Of the network: fp32, tf32, bf16, or auto (tf32 on a GPU, else fp32).")
    ] = "auto",
    jpeg_decoder: Annotated[
        str, Option(help="host, or device to decode and resize JPEG files on the GPU.")
    ] = "host",
    retrain: Annotated[
        bool, Option("--retrain", help="Let ConceptSHAP retrain its decoder for each subset.")
    ] = False,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    batch_size: options.BatchSize = None,
    cache_size: Annotated[
        float | None,
        Option(help="GB that each worker keeps between passes. Default: up to 1, or half a GPU."),
    ] = None,
    no_report: options.NoReport = False,
    overwrite: options.Overwrite = False,
) -> Outcome:
    """Find, locate and score a model's concepts. The same command again resumes."""
    run = eclad.extract(**options.for_api(locals()))
    return describe_run(run, None if no_report else eclad.write_report(run))


def explain(
    run: options.RunPath,
    images: Annotated[list[Path], Argument(help="Image files, folders of them, or a manifest.")],
    out: Annotated[Path, Option(help="The folder to write to.")],
    model: options.RunModel = None,
    weights: options.RunWeights = None,
    pattern: options.Pattern = None,
    novel_beyond: Annotated[
        float, Option(help="Mark pixels beyond this many radii of their concept. inf marks none.")
    ] = 1.25,
    device: options.Device = "auto",
    batch_size: options.BatchSize = None,
    overwrite: options.Overwrite = False,
) -> Outcome:
    """Show where a run's concepts are in new images, and how much they matter there."""
    from eclad_rapids.methods.explanation import named_images
    from eclad_rapids.models.loading import ModelSource
    from eclad_rapids.report.explanation_files import write_explanations

    opened = eclad.open_run(run)
    files = named_images(images, pattern)
    explain_files = partial(
        opened._explanations,
        ModelSource(model, weights),
        novel_beyond=novel_beyond,
        device=device,
        batch_size=batch_size,
    )
    index = write_explanations(
        opened, explain_files, files, out, options=novel_beyond, overwrite=overwrite
    )
    novel = [entry["image"] for entry in index if entry["novel_area"] > 0]
    notice = f"\nSomething is novel in {len(novel)}: {printable(some_of(novel))}." * bool(novel)
    return Outcome(
        {"out": str(out), "images": index},
        f"Explained {len(index)} images. {out} holds labels/, overlays/, importance.csv and "
        f"legend.png.{notice}",
    )
