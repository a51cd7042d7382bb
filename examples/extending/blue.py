"""Whether the model goes by the level of blue."""

from eclad_rapids.checks.aspect import aspect_check


class GiveBlue:
    key = "blue"

    def apply(self, images, donors, where):
        edited = images.clone()
        edited[..., 2] += (donors - images)[..., 2].mean(dim=(1, 2), keepdim=True)
        return edited


CHECK = aspect_check(
    "blue",
    GiveBlue(),
    revision=1,
    name="the level of blue",
    suspicion="That usually comes from the light.",
    needs=frozenset({"colour"}),
    if_unmet="Blue was not tested: the model takes grey images.",
)
