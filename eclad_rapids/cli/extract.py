"""`eclad extract`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import eclad_rapids as eclad
from eclad_rapids.cli import options
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.output import describe_run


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
