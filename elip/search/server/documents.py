"""Determines what each /rerank document is: inline images, an indexed image, or plain text.

Nothing that a document names is fetched or opened.
"""

import base64
import re
import string
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from elip.data.sources.rows import is_image_name
from elip.errors import ElipError
from elip.search.catalog import Id
from elip.search.index import MAX_QUERY_CHARACTERS, Index
from elip.search.server.messages import Document, ImagePart, is_int64

MAX_INLINE_IMAGES = 128
INLINE_IMAGE_REMEDY = "This server fetches no URL and opens no path, so send the file's content."

_DATA_URL = re.compile(r"data:\S")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")
_URL = re.compile(r"[a-zA-Z][\w+.-]{0,30}://\S*")
_PATH_PREFIX = re.compile(r"(~|\.{0,2}|[a-zA-Z]:)[/\\]{1,2}[\w.]")
_ONE_OR_TWO_TOKENS = re.compile(r"[\w./\\:#@+=-]++( [\w./\\:#@+=-]++)?")
_DIGIT_OR_SEPARATOR = re.compile(r"[\d_]|\w[-./\\:#@]\w")


@dataclass
class ResolvedDocuments:
    """Each document's index in the request is a key of exactly one of these."""

    inline_images: dict[int, list[bytes]] = field(default_factory=dict)
    image_ids: dict[int, Id] = field(default_factory=dict)
    texts: dict[int, str] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)


def decode_inline_images(documents: Sequence[Document]) -> dict[int, list[bytes]]:
    """Returns the image files of each document that has any, by the document's index."""
    encoded_images = {index: images for index, images in enumerate(map(_get_encoded_images, documents)) if images}
    image_count = sum(map(len, encoded_images.values()))
    if image_count > MAX_INLINE_IMAGES:
        raise ElipError(f"A request may contain {MAX_INLINE_IMAGES} images, got {image_count}. Split the request.")
    return {index: [_decode_base64(image, index) for image in images] for index, images in encoded_images.items()}


def _get_encoded_images(document: Document) -> list[str]:
    images = [] if document.image is None else [document.image]
    for part in document.content or ():
        if isinstance(part, ImagePart):
            images.append(part.image_url if isinstance(part.image_url, str) else part.image_url.url)
    if has_data_url_text(document):
        images.append(document.get_text())
    return images


def has_data_url_text(document: Document) -> bool:
    return _DATA_URL.match(document.get_text()) is not None


def _decode_base64(image: str, document_index: int) -> bytes:
    payload = image.partition(";base64,")[2] if image.startswith("data:") else image
    try:
        return base64.b64decode(payload.encode().translate(None, string.whitespace.encode()), validate=True)
    except ValueError as error:
        raise ElipError(f"Document {document_index} is neither base64 nor a data URL. {INLINE_IMAGE_REMEDY}") from error


def resolve_ids(index: Index, names: Iterable[Id]) -> dict[Id, Id]:
    """Maps each of `names` that `index` contains to its stored id.

    Some clients can send only strings, so "7" also finds the image that was added as the integer 7.
    """
    stored_ids = dict[Id, Id]()
    with index.catalog.transaction() as transaction:
        for name in set(names):
            if transaction.find(name):
                stored_ids[name] = name
            elif isinstance(name, str) and _INTEGER.fullmatch(name):
                integer_id = int(name)
                if is_int64(integer_id) and transaction.find(integer_id):
                    stored_ids[name] = integer_id
    return stored_ids


def resolve_documents(
    documents: Sequence[Document], inline_images: dict[int, list[bytes]], index: Index | None
) -> ResolvedDocuments:
    """Looks up the documents without `inline_images` in `index`.

    Raises:
        ElipError: If a document is a URL, or if no document can be scored.
    """
    resolved = ResolvedDocuments(inline_images)
    names = {
        document_index: document.get_text() if document.id is None else document.id
        for document_index, document in enumerate(documents)
        if document_index not in inline_images
    }
    stored_ids = resolve_ids(index, names.values()) if names and index is not None else {}
    has_images = bool(inline_images or stored_ids)
    for document_index, name in names.items():
        text = str(name).strip()
        if name in stored_ids:
            resolved.image_ids[document_index] = stored_ids[name]
        elif _URL.fullmatch(text):
            raise ElipError(f"Document {document_index} is a URL. {INLINE_IMAGE_REMEDY}")
        elif not text:
            resolved.errors[document_index] = "The document is empty."
        elif has_images or documents[document_index].id is not None or _looks_like_id(text):
            # Text is not scored beside images: text-text cosines are higher than any image's, so it would rank first.
            problem = "is not in the index" if index is not None else "cannot be looked up, as the server has no index"
            resolved.errors[document_index] = f"The id {text[:200]!r} {problem}."
        else:
            resolved.texts[document_index] = text[:MAX_QUERY_CHARACTERS]  # far beyond any context length
    if documents and len(resolved.errors) == len(documents):
        raise ElipError(f"No document can be scored. Document 0: {resolved.errors[0]}")
    return resolved


def _looks_like_id(text: str) -> bool:
    """Returns whether `text` is a path, an image's file name, or a code such as `SKU 42` or `red-boots`."""
    if _PATH_PREFIX.match(text) or is_image_name(text):
        return True
    return bool(_ONE_OR_TWO_TOKENS.fullmatch(text) and _DIGIT_OR_SEPARATOR.search(text))
