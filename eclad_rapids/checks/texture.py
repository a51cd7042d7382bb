"""Whether the model goes by fine detail: by its strength at each frequency, or by its grain."""

from eclad_rapids.checks.aspect import aspect_check

CHECK = aspect_check(
    "texture",
    "texture",
    "grain",
    revision=2,
    name="the fine texture (noise, sharpness and compression)",
    suspicion="That usually comes from the camera or the file, unless the classes are materials.",
)
