"""Scores the documents of a /rerank request and builds the response."""

import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from elip.errors import ImageError
from elip.reranker import Reranker
from elip.runtime.progress import log
from elip.search.catalog import Id
from elip.search.index import Index
from elip.search.server.documents import ResolvedDocuments, has_data_url_text, resolve_documents
from elip.search.server.messages import Document, RerankRequest, RerankResponse, RerankResult, Usage
from elip.search.server.relevance import compute_relevance_scores
from elip.text import printable


def rerank_documents(
    model: Reranker, index: Index | None, request: RerankRequest, inline_images: dict[int, list[bytes]]
) -> RerankResponse:
    """Returns one result for each document, best first, of which `request.top_n` are kept."""
    query = request.query
    documents = resolve_documents(request.documents, inline_images, index)
    if documents.texts:
        scores = _score_texts(model, query, documents.texts)
        relevance_scores = torch.tensor(list(scores.values())).clamp(0, 1)
    else:
        scores = _score_indexed_images(index, query, documents.image_ids)
        scores |= _score_inline_images(model, query, documents.inline_images)
        relevance_scores = compute_relevance_scores(model, torch.tensor(list(scores.values())))
    results = [
        RerankResult(index=document_index, relevance_score=relevance_score, score=score)
        for (document_index, score), relevance_score in zip(scores.items(), relevance_scores.tolist(), strict=True)
    ]
    results.sort(key=lambda result: (-scores[result.index], result.index))
    for document_index, error in documents.errors.items():
        results.append(RerankResult(index=document_index, relevance_score=0, error=error))
    results = results[: request.top_n or None]
    if request.return_documents is not False:
        for result in results:
            result.document = _echo_document(request.documents[result.index], bool(request.return_documents))
    token_count = _count_tokens(model, query)
    return RerankResponse(
        id=str(uuid.uuid4()),
        model=get_model_name(model),
        usage=Usage(prompt_tokens=token_count, total_tokens=token_count),
        results=results,
        query_truncated=bool(model.backbone.cuts_short([query])),
        warnings=_report_unscored_input(model, request, documents),
    )


def get_model_name(model: Reranker) -> str:
    return printable(Path(model.origin or model.backbone.spec.name).name)


def _score_indexed_images(index: Index | None, query: str, image_ids: Mapping[int, Id]) -> dict[int, float]:
    if index is None or not image_ids:
        return {}
    score_by_id = {hit["id"]: hit["score"] for hit in index.rerank(query, image_ids.values())}
    return {document_index: score_by_id[image_id] for document_index, image_id in image_ids.items()}


def _score_inline_images(model: Reranker, query: str, images: Mapping[int, list[bytes]]) -> dict[int, float]:
    """A document with several images has the score of its best one."""
    if not images:
        return {}
    try:
        scores = model.score(query, [*contents for contents in images.values()])[0]
    except ImageError:
        _check_images(model, images)
        raise
    scores_by_document = scores.split([len(contents) for contents in images.values()])
    return {document_index: float(own.max()) for document_index, own in zip(images, scores_by_document, strict=True)}


def _check_images(model: Reranker, images: Mapping[int, list[bytes]]) -> None:
    """Raises an ImageError that names the first document with an undecodable image."""
    for document_index, contents in images.items():
        try:
            for content in contents:
                model.backbone.spec.preprocessing.load(content)
        except ImageError as error:
            raise ImageError(f"Document {document_index}: {error}.") from error


def _score_texts(model: Reranker, query: str, texts: Mapping[int, str]) -> dict[int, float]:
    embeddings = model.encode_text([query, *texts.values()])
    return dict(zip(texts, (embeddings[1:] @ embeddings[0]).tolist(), strict=True))


def _count_tokens(model: Reranker, query: str) -> int:
    special_tokens, tokens = model.backbone.tokenize(["", query])
    return int(torch.isin(tokens, special_tokens, invert=True).sum())


def _echo_document(document: Document, with_images: bool) -> dict[str, Any]:
    """LiteLLM requires the string `text` in every document."""
    text = document.get_text() or ("" if document.id is None else str(document.id))
    if with_images:
        return document.model_dump(exclude_none=True) | {"text": text}
    return {"text": "" if has_data_url_text(document) else text}


def _report_unscored_input(model: Reranker, request: RerankRequest, documents: ResolvedDocuments) -> list[str]:
    """Returns the response's warnings. Unknown ids are also logged, since most client libraries drop `warnings`."""
    warnings = []
    if documents.errors:
        first_index, first_error = next(iter(documents.errors.items()))
        warnings.append(
            f"{len(documents.errors)} of {len(request.documents)} documents were not scored, and rank last. "
            f"Document {first_index}: {first_error}"
        )
        log.warning(warnings[-1])
    if documents.texts:
        warnings.append(
            "No document is an image or an id in the index. The scores are cosines between the backbone's text "
            "embeddings, not the re-ranker's scores."
        )
        if truncated_count := int(model.backbone.cuts_short(list(documents.texts.values())).sum()):
            warnings.append(f"{truncated_count} text documents were truncated to the backbone's context length.")
    image_documents = [request.documents[index] for index in documents.inline_images]
    image_documents += [request.documents[i] for i in documents.image_ids if request.documents[i].id is not None]
    if any(document.get_text() and not has_data_url_text(document) for document in image_documents):
        warnings.append("Documents that have both images and text were scored by their images alone.")
    return warnings
