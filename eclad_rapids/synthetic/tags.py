"""Planting a shortcut in a drawn dataset."""

from pathlib import Path

from PIL import Image

from eclad_rapids._files import replacing


def copy_with_tag(data: Path, tagged_class: str, out: Path) -> Path:
    """Copy class folders of PNG files to `out`, with a tag in the corner of one class's images."""
    for file in sorted(data.glob("*/*.png")):
        with Image.open(file) as picture, replacing(out / file.relative_to(data)) as partial:
            if file.parent.name == tagged_class:
                start, stop = picture.width // 20, picture.width // 7
                picture.paste("blue", (start, start, stop, stop))
            picture.save(partial, "PNG")
    return out
