"""Request and response bodies. Those of /rerank follow the APIs of Cohere, Jina and vLLM."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, field_validator, model_validator

from elip.search.hits import Hit
from elip.search.index import MAX_QUERY_CHARACTERS
from elip.search.options import DEFAULT_LIMIT
from elip.text import printable

MAX_RESULTS = 1000
"""Also limits the candidates of a search, and the documents to re-rank."""
MAX_CONTENT_PARTS = 256
MAX_OBJECT_KEYS = 100
"""Limits the columns of `where`, and the fields of a search request."""
MAX_FILTER_VALUES = 1000


def _replace_surrogates(value: Any) -> Any:
    """JSON can escape half of a surrogate pair, which cannot be tokenized, looked up or echoed."""
    return printable(value) if isinstance(value, str) and not value.isascii() else value


def _check_key_count(value: Any) -> Any:
    """pydantic applies `max_length` to a dict only after it has validated every item."""
    if isinstance(value, dict) and len(value) > MAX_OBJECT_KEYS:
        raise ValueError(f"expected at most {MAX_OBJECT_KEYS} keys, got {len(value):,}")
    return value


Text = Annotated[str, BeforeValidator(_replace_surrogates)]
Query = Annotated[
    str,
    Field(min_length=1, max_length=MAX_QUERY_CHARACTERS, examples=["a dog catching a ball"]),
    BeforeValidator(_replace_surrogates),
]
QueryTruncated = Annotated[bool, Field(description="Whether the query was truncated to the backbone's context length.")]
Count = Annotated[int, Field(ge=1, le=MAX_RESULTS)]
FilterValue = str | bool | int | float
FilterValues = Annotated[list[FilterValue], Field(max_length=MAX_FILTER_VALUES, fail_fast=True)]
Filters = Annotated[dict[str, FilterValue | FilterValues], Field(fail_fast=True), BeforeValidator(_check_key_count)]


class SearchRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    query: Query
    limit: Count = DEFAULT_LIMIT
    top_k: Annotated[Count | None, Field(description="The number of candidates to re-rank.")] = None
    where: Annotated[
        Filters | None,
        Field(description="For some columns, the value or the list of values that a hit must have.", examples=[{}]),
    ] = None
    min_score: Annotated[float | None, Field(ge=0, le=1, description="The lowest probability of a hit.")] = None
    rerank: bool = True

    @model_validator(mode="before")
    @classmethod
    def check_field_count(cls, body: Any) -> Any:
        return _check_key_count(body)


class SearchResponse(BaseModel):
    hits: list[Hit]
    query_truncated: QueryTruncated


class ImageUrl(BaseModel):
    url: Annotated[Text, Field(description="A data URL.")]


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: Annotated[ImageUrl | str, BeforeValidator(_replace_surrogates)]


class TextPart(BaseModel):
    type: Literal["text"]
    text: Text


ContentPart = Annotated[ImagePart | TextPart, Field(discriminator="type")]
ContentParts = Annotated[list[ContentPart], Field(min_length=1, max_length=MAX_CONTENT_PARTS, fail_fast=True)]


class Document(BaseModel):
    """One document. It is scored by its inline images if it has any, else by `id`, else by its text."""

    image: Annotated[Text | None, Field(description="An image file in base64, or a data URL.")] = None
    id: Annotated[
        StrictInt | str | None, Field(description="An id in the index."), BeforeValidator(_replace_surrogates)
    ] = None
    text: Annotated[Text | None, Field(description="An id in the index, a data URL, or plain text.")] = None
    content: Annotated[ContentParts | None, Field(description="vLLM's content parts.")] = None

    @model_validator(mode="before")
    @classmethod
    def expand_shorthand(cls, document: Any) -> Any:
        match document:
            case str():
                return {"text": document}
            case int():
                return {"id": document}
            case {"content": str(text)}:
                return document | {"content": [{"type": "text", "text": text}]}
        return document

    @model_validator(mode="after")
    def check_fields(self) -> Document:
        if all(value is None for value in (self.image, self.id, self.text, self.content)):
            raise ValueError("expected one of the fields image, id, text and content")
        if isinstance(self.id, int) and not is_int64(self.id):
            raise ValueError("id must be a string or a 64-bit integer")
        return self

    def get_text(self) -> str:
        """Joins `text` and the text parts."""
        part_texts = [part.text for part in self.content or () if isinstance(part, TextPart)]
        return "\n".join(part_texts if self.text is None else [self.text, *part_texts])


def is_int64(value: int) -> bool:
    return -(2**63) <= value < 2**63


class RerankRequest(BaseModel):
    """Other fields, such as `model`, are accepted and have no effect."""

    query: Annotated[Query, Field(description="A string, or content parts of the type `text`.")]
    documents: Annotated[
        list[Document],
        Field(
            max_length=MAX_RESULTS,
            fail_fast=True,
            description='A string is short for `{"text": ...}`, and an integer for `{"id": ...}`.',
            examples=[["/photos/1.jpg", {"image": "BASE64"}]],
        ),
    ]
    top_n: Annotated[int | None, Field(ge=0, description="The most results to return. Default, or 0: all.")] = None
    return_documents: Annotated[
        bool | None, Field(description="Whether results echo their documents. Default: without the inline images.")
    ] = None

    @field_validator("query", mode="before")
    @classmethod
    def join_query_parts(cls, query: Any) -> Any:
        if not isinstance(query, dict | list):
            return query
        parsed = Document.model_validate({"content": query} if isinstance(query, list) else query)
        if parsed.image is not None or any(isinstance(part, ImagePart) for part in parsed.content or ()):
            raise ValueError("expected only text, since elip does not search by image")
        return parsed.get_text()

    @field_validator("documents", mode="before")
    @classmethod
    def wrap_single_document(cls, documents: Any) -> Any:
        """vLLM accepts one document in place of a list."""
        return [documents] if isinstance(documents, str | dict) else documents


class RerankResult(BaseModel):
    index: int
    relevance_score: Annotated[float, Field(description="From 0 to 1. With a calibrated model, a probability.")]
    score: Annotated[float | None, Field(description="The raw score. Absent if there is an `error`.")] = None
    error: Annotated[str | None, Field(description="Why the document could not be scored.")] = None
    document: dict[str, Any] | None = None


class Usage(BaseModel):
    """Counts the query's tokens."""

    prompt_tokens: int
    total_tokens: int


class RerankResponse(BaseModel):
    id: str
    model: str
    usage: Usage
    results: list[RerankResult]
    query_truncated: QueryTruncated
    warnings: Annotated[list[str], Field(description="The parts of the request that the re-ranker did not score.")]
