"""What the synthetic datasets show, after Appendix C of the ECLAD paper."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Glyph:
    """How one primitive is drawn in one class.

    Successive images take its `characters` in turn, and a space leaves it out of that image.
    """

    primitive: int
    characters: str
    font_size: int  # in an image of 224 px
    fill: str


@dataclass(frozen=True)
class Scene:
    """What the images of one dataset show.

    Primitives are the things in an image. They are numbered from 1, and the last is the background.
    """

    primitives: tuple[str, ...]
    classes: dict[str, Glyph]  # the glyph that defines each class, and so counts as important
    distractors: tuple[Glyph, ...]
    background: str

    @property
    def fills(self) -> set[str]:
        """The names of all the colours and materials that the scene uses."""
        return {self.background, *(g.fill for g in (*self.classes.values(), *self.distractors))}


_PLUS = Glyph(3, "+", 80, "cotton")

SCENES = {
    "AB": Scene(
        ("A", "B", "plus", "background"),
        {"A": Glyph(1, "A", 40, "cork"), "B": Glyph(2, "B", 40, "green")},
        (_PLUS,),
        "orange_peel",
    ),
    "ABplus": Scene(
        ("A", "B", "plus", "star", "slash", "hash", "X", "background"),
        {"A": Glyph(1, "A", 40, "aluminium_foil"), "B": Glyph(2, "B", 40, "green")},
        (
            Glyph(3, "+", 60, "red"),
            Glyph(4, "*", 70, "blue"),
            Glyph(5, "/", 50, "black"),
            Glyph(6, "#", 45, "purple"),
            Glyph(7, "X", 40, "cyan"),
        ),
        "sponge",
    ),
    # These font sizes make the letters 100 and 40 pixels high.
    "BigSmall": Scene(
        ("big B", "small B", "plus", "background"),
        {"big": Glyph(1, "B", 137, "blue"), "small": Glyph(2, "B", 55, "blue")},
        (_PLUS,),
        "cork",
    ),
    "CO": Scene(
        ("C", "O", "plus", "background"),
        {"C": Glyph(1, "C", 100, "aluminium_foil"), "O": Glyph(2, "O", 100, "aluminium_foil")},
        (_PLUS,),
        "cork",
    ),
    "colorGB": Scene(
        ("blue or green letter", "other green letter", "plus", "background"),
        {"B": Glyph(1, "AB", 60, "blue"), "G": Glyph(1, "AB", 60, "green")},
        (Glyph(2, "CD ", 60, "green"), _PLUS),
        "orange_peel",
    ),
    "isA": Scene(
        ("A", "other letter", "background"),
        {"isA": Glyph(1, "A", 80, "blue"), "notA": Glyph(2, "BCDEFGH", 80, "blue")},
        (),
        "grey",
    ),
}
