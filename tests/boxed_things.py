"""Red and green squares with their boxes, in each format of annotations."""

import json

import numpy as np
from PIL import Image
from scipy import ndimage

from tests.counted_things import COLOURS, SIZE, draw

NAMES = ["red", "green"]
OUTPUTS = {"red": 1, "green": 2}


def boxes_in(pixels):
    """Return the class, x0, y0, x1 and y1 of each square."""
    found = []
    for k, name in enumerate(NAMES):
        squares = ndimage.find_objects(ndimage.label((pixels == COLOURS[name]).all(axis=2))[0])
        found += [(k, x.start, y.start, x.stop, y.stop) for y, x in squares]
    return found


def write_boxed(root, count=24, change=lambda _number, boxes: boxes, blue=lambda _red: 1):
    """Write the images once, with a `data.yaml`, a `coco.json` and `Annotations/`."""
    rng, images, things = np.random.default_rng(0), [], []
    (root / "Annotations").mkdir(parents=True)
    for folder in ("images", "labels"):
        (root / folder).mkdir()
    for i in range(count):
        pixels = draw(rng, {"red": i % 2, "green": i // 2 % 2, "blue": blue(i % 2)})
        Image.fromarray(pixels).save(root / "images" / f"{i:03d}.png")
        images.append({"id": i, "file_name": f"{i:03d}.png", "width": SIZE, "height": SIZE})
        lines, objects = "", ""
        for k, x0, y0, x1, y1 in change(i, boxes_in(pixels)):
            shares = np.array([(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0]) / SIZE
            lines += f"{k} {' '.join(map(str, shares))}\n"
            things.append({"image_id": i, "category_id": k + 1, "bbox": [x0, y0, x1 - x0, y1 - y0]})
            corners = {"xmin": x0 + 1, "ymin": y0 + 1, "xmax": x1, "ymax": y1}
            box = "".join(f"<{name}>{value}</{name}>" for name, value in corners.items())
            objects += f"<object><name>{NAMES[k]}</name><bndbox>{box}</bndbox></object>"
        (root / "labels" / f"{i:03d}.txt").write_text(lines)
        size = f"<size><width>{SIZE}</width><height>{SIZE}</height></size>"
        (root / "Annotations" / f"{i:03d}.xml").write_text(
            f"<annotation>{size}{objects}</annotation>"
        )
    (root / "data.yaml").write_text(f"path: /on/another/machine\nval: images\nnames: {NAMES}\n")
    categories = [{"id": number, "name": name} for name, number in OUTPUTS.items()]
    document = {"images": images, "annotations": things, "categories": categories}
    (root / "coco.json").write_text(json.dumps(document))
    return root
