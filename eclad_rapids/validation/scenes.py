"""What the synthetic datasets show, after Appendix C of the ECLAD paper."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Glyph:
    """One primitive in one class. A space among its characters stands for leaving it out."""

    primitive: int
    characters: str
    font_size: int  # in an image of 224 px
    fill: str


@dataclass(frozen=True)
class Scene:
    """Primitives are numbered from 1, and the last is the background."""

    primitives: tuple[str, ...]
    classes: dict[str, Glyph]  # the glyph that makes each class, and so is important
    distractors: tuple[Glyph, ...]
    background: str

    @property
    def fills(self) -> set[str]:
        return {self.background, *(g.fill for g in (*self.classes.values(), *self.distractors))}


_PLUS = Glyph(3, "+", 80, "cotton")

SCENES = {
    "AB": Scene(
        ("A", "B", "plus", "background"),
        {"A": Glyph(1, "A", 40, "cork"), "B": Glyph(2, "B", 40, "green")},
        (_PLUS,),
        "orange_peel",
    ),
}
