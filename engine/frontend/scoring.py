"""Scores pairs of texts and classifies texts, for the server and the Python API alike.

Each task is two steps around `AsyncEngine.submit_embedding`: one makes the prompts, and the other
reads the finished generation.
"""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from headrace.engine.backends.batch import Floats
from headrace.engine.checkpoints.tokenizer import Tokenizer
from headrace.engine.errors import ContextLengthError, GenerationError, InvalidRequestError
from headrace.engine.frontend.async_engine import AsyncEngine
from headrace.engine.frontend.generation import Generation
from headrace.engine.frontend.pair_template import PairTemplate
from headrace.engine.info import ClassifierInfo, ModelInfo

Pair = tuple[str, str]  # a query and a document


def make_pairs(queries: str | Sequence[str], documents: str | Sequence[str]) -> list[Pair]:
    """One query goes with every document, and several each with their own."""
    queries = [queries] if isinstance(queries, str) else queries
    documents = [documents] if isinstance(documents, str) else documents
    if not documents:
        raise InvalidRequestError("there must be at least one document", "documents")
    if len(queries) not in (1, len(documents)):
        message = f"there must be one query or one for each document, not {len(queries)}"
        raise InvalidRequestError(message, "queries")
    return list(zip(list(queries) * (len(documents) // len(queries)), documents, strict=True))


def pair_prompts(
    engine: AsyncEngine,
    pairs: Sequence[Pair],
    truncate_prompt_tokens: int | None = None,
    max_tokens_per_doc: int | None = None,
    chat_template: str | None = None,
) -> list[list[int]]:
    """A reranker reads each pair as one prompt, and an embedding model each distinct text.

    Truncation cuts the end of the longer text first; -1 keeps what fits in the context.
    """
    _check_scores(engine.info)
    tokenizer, classifier = engine.tokenizer, engine.info.classifier
    if classifier and (template := PairTemplate.find(engine, chat_template)):
        templated = _TemplateFrame(engine, template, truncate_prompt_tokens, max_tokens_per_doc)
        return [templated.fill(*pair) for pair in pairs]
    encode = cache(partial(tokenizer.encode, add_special_tokens=False))

    def tokens(text: str, is_document: bool) -> list[int]:
        """A reranker's default prompt goes before the query alone."""
        if not is_document:
            return encode(engine.info.default_prompt + text, param="query")
        prompt = "" if classifier else engine.info.default_prompt
        most = max_tokens_per_doc and max_tokens_per_doc + len(encode(prompt))
        return encode(prompt + text, param="documents")[:most]

    if classifier is None:
        frame = _Frame(engine, 1, truncate_prompt_tokens, "documents")
        return [frame.fill(tokens(*text)) for text in _distinct_texts(pairs)]

    @cache
    def query_tokens(query: str) -> list[int]:
        """A separator inside the query would end it early."""
        return [token for token in tokens(query, False) if token != classifier.separator_id]

    frame = _Frame(engine, 2, truncate_prompt_tokens, "documents")
    return [frame.fill(query_tokens(query), tokens(document, True)) for query, document in pairs]


def pair_scores(
    info: ModelInfo, pairs: Sequence[Pair], generation: Generation, *, use_activation: bool = True
) -> list[float]:
    """The sigmoid of a reranker's logit, or the cosine of an embedding model's two vectors."""
    if info.classifier:
        return [row[0] for row in class_probabilities(info, generation, use_activation)]
    vectors = _vectors(generation)
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    by_text = dict(zip(_distinct_texts(pairs), vectors, strict=True))
    return [float(by_text[query, False] @ by_text[document, True]) for query, document in pairs]


def text_prompts(
    engine: AsyncEngine,
    inputs: Sequence[str | list[int]],
    truncate_prompt_tokens: int | None = None,
) -> list[list[int]]:
    """A classifier's prompts. Token ids are taken as they stand."""
    classifier_of(engine.info)
    frame = _Frame(engine, 1, truncate_prompt_tokens, "input")
    encode = partial(engine.tokenizer.encode, add_special_tokens=False, param="input")
    prompt = engine.info.default_prompt
    return [frame.fill(encode(prompt + item)) if isinstance(item, str) else item for item in inputs]


def classifier_of(info: ModelInfo) -> ClassifierInfo:
    if info.classifier is None:
        raise InvalidRequestError(f"{info.architecture} is not a classifier", "model")
    return info.classifier


def class_probabilities(
    info: ModelInfo, generation: Generation, use_activation: bool = True
) -> list[list[float]]:
    """For each prompt, a number for each label: its logit, without `use_activation`."""
    values = logits = _vectors(generation).astype(np.float64)
    if use_activation and classifier_of(info).exclusive:
        values = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
    elif use_activation:
        values = np.exp(-np.logaddexp(0, -logits))
    rows: list[list[float]] = values.tolist()
    return rows


class _Frame:
    """The special tokens that go before, between and after one text or two."""

    def __init__(self, engine: AsyncEngine, texts: int, truncate: int | None, param: str) -> None:
        self._param = param
        self._parts = _special_parts(engine.tokenizer, texts)
        self._context = context = engine.limits.max_model_len
        self._most = context if truncate == -1 else truncate
        self._size = sum(map(len, self._parts))
        _check_room(self._most, self._size + texts)

    def fill(self, *texts: list[int]) -> list[int]:
        lengths = [len(text) for text in texts]
        if self._most is not None:
            lengths = _shorten(lengths, self._most - self._size)
        if (total := self._size + sum(lengths)) > self._context:  # before a query is copied often
            raise ContextLengthError(self._context, f"but an input needs {total}", self._param)
        prompt = self._parts[0][:]
        for text, length, after in zip(texts, lengths, self._parts[1:], strict=True):
            prompt += text[:length] + after
        return prompt


class _TemplateFrame:
    """A pair is rendered and then tokenized whole. Truncation cuts its texts, not the template."""

    def __init__(
        self,
        engine: AsyncEngine,
        template: PairTemplate,
        truncate: int | None,
        max_tokens_per_doc: int | None,
    ) -> None:
        self._template, self._most_per_document = template, max_tokens_per_doc
        self._token_ends = cache(partial(_token_ends, engine.tokenizer))
        self._context = engine.limits.max_model_len
        self._most = self._context if truncate == -1 else truncate
        _check_room(self._most, len(template.encode("", "")) + 2)

    def fill(self, query: str, document: str) -> list[int]:
        ends = self._token_ends(query, "query"), self._token_ends(document, "documents")
        lengths = [len(ends[0]), len(ends[1][: self._most_per_document])]

        def encode(lengths: list[int]) -> list[int]:
            return self._template.encode(*map(_first_tokens, (query, document), ends, lengths))

        if self._most is None:
            prompt = encode(lengths)
        else:
            # Texts may merge with the template's, so only the whole prompt tells what fits.
            lengths = _shorten(lengths, self._most)
            while (excess := len(prompt := encode(lengths)) - self._most) > 0 and any(lengths):
                lengths = _shorten(lengths, max(sum(lengths) - excess, 0))
        if len(prompt) > self._context:
            raise ContextLengthError(
                self._context, f"but an input needs {len(prompt)}", "documents"
            )
        return prompt


def _token_ends(tokenizer: Tokenizer, text: str, param: str) -> list[int]:
    """Where in the text each of its tokens ends."""
    tokenizer.encode(text, param=param)  # which refuses a text that is not Unicode
    (encoding,) = tokenizer.backend.encode_batch([text], add_special_tokens=False)
    return [end for _, end in encoding.offsets]


def _first_tokens(text: str, ends: list[int], count: int) -> str:
    return text if count == len(ends) else text[: ends[count - 1] if count else 0]


def _check_room(most: int | None, least: int) -> None:
    if most is not None and most < least:
        message = f"truncate_prompt_tokens must be -1, or at least {least}"
        raise InvalidRequestError(message, "truncate_prompt_tokens")


def _special_parts(tokenizer: Tokenizer, texts: int) -> list[list[int]]:
    """Read from what the tokenizer makes of a sample, so that a query is tokenized only once."""
    sample = tokenizer.backend.encode("a", "a" if texts == 2 else None)
    ordinary = [index for index, special in enumerate(sample.special_tokens_mask) if not special]
    each = len(ordinary) // texts
    starts = [0, *(index + 1 for index in ordinary[each - 1 :: each])]
    ends = [*ordinary[::each], len(sample.ids)]
    return [sample.ids[start:end] for start, end in zip(starts, ends, strict=True)]


def _shorten(lengths: list[int], room: int) -> list[int]:
    """The shorter text keeps up to half of the room, and the longer one gets the rest."""
    if len(lengths) == 1:
        return [min(lengths[0], room)]
    short = min(*lengths, room // 2)
    long = min(max(lengths), room - short)
    return [short, long] if lengths[0] <= lengths[1] else [long, short]


def _distinct_texts(pairs: Sequence[Pair]) -> list[tuple[str, bool]]:
    """Each with whether it is a document."""
    return list(dict.fromkeys(text for q, d in pairs for text in ((q, False), (d, True))))


def _check_scores(info: ModelInfo) -> None:
    """A chat model's vectors would give numbers too, but they say little about relevance."""
    if info.classifier and (count := len(info.classifier.labels)) > 1:
        message = f"{info.architecture} has {count} labels, and a reranker has only one"
        raise InvalidRequestError(message, "model")
    if info.generates and not (info.classifier or info.is_embedder):
        message = f"{info.architecture} is neither a reranker nor an embedding model"
        raise InvalidRequestError(message, "model")


def _vectors(generation: Generation) -> Floats:
    found = [prompt.embedding for prompt in generation.prompts if prompt.embedding is not None]
    if len(found) < len(generation.prompts) or not np.isfinite(found).all():
        raise GenerationError("the model's output was not finite")
    return np.stack(found)
