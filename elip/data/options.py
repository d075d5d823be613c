"""How to read a source. Kept apart from the readers so that `elip --help` need not import them."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import ClassVar, Self

from elip.errors import ElipError

DEFAULT_TEMPLATES = ("a photo of a {}.",)
TRAINING_TEMPLATES = (
    *DEFAULT_TEMPLATES,
    "{}",
    "a {}",
    "the {}",
    "photo of {}",
    "{} image",
    "a picture of the {}.",
    "this is a {}",
)
"""`prepare`'s default. A model that is trained on one phrasing of each class gains only on that phrasing."""


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """How to read the sources."""

    images: Path | None = None
    """The folder that relative image paths start from. Default: the source file's folder."""
    image_column: str | None = None
    """The column of image paths, or a shard's image member, if it has no common name."""
    caption_column: str | None = None
    """The column of captions, or a shard's caption member, if it has no common name."""
    split_column: str | None = None
    """The column that says train, validation or test. Default: `split`, if present. '' ignores it."""
    item_column: str | None = None
    """The column that ties several photos to one product. Default: `item_id`, `product_id` or `sku`."""
    grade_column: str | None = None
    """The column of clicks or grades that says which rows match. Default: one with such a name. '' ignores it."""
    min_grade: float | None = None
    """The lowest grade that counts as a match. It is not needed for clicks, or for grades of 0 and 1."""
    class_folders: bool = False
    """Take folders' names as classes, also where they look like shards or have captions beside them."""
    encoding: str = "utf-8-sig"
    """The encoding of text files. Excel's plain CSV is usually cp1252, and its Unicode text is utf-16."""
    templates: tuple[str, ...] | None = None
    """Captions for classes, with {} for the name. Default: 'a photo of a {}.', or the bare name in a benchmark.
    `prepare` uses both, and six more."""
    limit: int | None = None
    """Use only this many images, drawn at random with the seed."""

    needs_images: ClassVar[bool] = True
    needs_captions: ClassVar[bool] = True
    reads_text: ClassVar[bool] = True
    reads_grades: ClassVar[bool] = True
    reads_uid: ClassVar[bool] = False
    reads_metadata: ClassVar[bool] = False
    allows_urls: ClassVar[bool] = False

    @classmethod
    def like(cls, options: SourceOptions | None) -> Self:
        return cls(**{field.name: getattr(options, field.name) for field in fields(cls)}) if options else cls()

    def __post_init__(self) -> None:
        if self.images is not None:
            object.__setattr__(self, "images", Path(self.images))
        if isinstance(self.templates, str):
            object.__setattr__(self, "templates", (self.templates,))
        if self.limit is not None and self.limit < 1:
            raise ElipError(f"--limit must be at least 1, not {self.limit}.")
        if self.templates is not None and not (self.templates and all("{}" in each for each in self.templates)):
            raise ElipError("Each of --templates needs {} where the class name goes.")
        try:
            "".encode(self.encoding)
        except LookupError as error:
            raise ElipError(f"Unknown --encoding '{self.encoding}'. Try utf-8, utf-16 or cp1252.") from error


class WithUids(SourceOptions):
    """For a job that also reads the column `uid`, by which DataComp's embeddings name their images."""

    reads_uid = True


class ForCaptions(SourceOptions):
    """For a job that opens no image: a table may have no image column, or one of URLs."""

    needs_images = False
    reads_grades = False
    allows_urls = True


class ForUrlSubset(ForCaptions):
    """For a job that selects the pairs to download. A row that is not a match is not a pair."""

    reads_grades = True


class ForUrlCopy(SourceOptions):
    """For a job that copies the cells of a table of URLs, with the columns that `prepare` detects."""

    reads_metadata = True
    allows_urls = True


class ForImages(SourceOptions):
    """For a job that needs no caption. A label counts as one."""

    needs_captions = False
    reads_grades = False


class ForPixels(ForImages):
    """For a job that uses neither captions nor labels, so that nothing about them can stop it."""

    reads_text = False


class ForIndex(ForPixels):
    """For an index, which keeps a table's other columns as they are."""

    reads_metadata = True
