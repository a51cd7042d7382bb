"""A folder of classes, packed as WebDataset and as Hugging Face's `datasets` would pack it."""

import io
import json
import tarfile

import numpy as np
import pyarrow as pa
from pyarrow import parquet


def shuffled(folder):
    files = sorted(folder.rglob("*.png"))
    return [files[k] for k in np.random.default_rng(0).permutation(len(files))]


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as shard:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            shard.addfile(header, io.BytesIO(content))
    return path


def write_shards(folder, out, count=3):
    for number in range(count):
        members = {}
        for file in shuffled(folder)[number::count]:
            key = f"{file.parent.name}/{file.stem}"
            members |= {f"{key}.png": file.read_bytes(), f"{key}.cls": file.parent.name.encode()}
        write_tar(out / f"train-{number:03d}.tar", members)
    return out / f"train-{{000..{count - 1:03d}}}.tar"


def write_parquet(folder, path, names=None, **columns):
    files, names = shuffled(folder), names or sorted(each.name for each in folder.iterdir())
    features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    table = {
        "image": [{"bytes": file.read_bytes(), "path": file.name} for file in files],
        "label": [names.index(file.parent.name) for file in files],
    }
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pa.table(table | columns, metadata=metadata), path, row_group_size=5)
    return path
