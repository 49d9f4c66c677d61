"""Frames a reranker's pair with a chat template, which gets the roles `query` and `document`."""

from headrace.engine.checkpoints.hub import one_line
from headrace.engine.errors import InvalidRequestError
from headrace.engine.frontend.async_engine import AsyncEngine

# Texts to find again in what a template renders.
_QUERY, _DOCUMENT, _CHAT = "Probe1", "Probe2", "Probe3"


class PairTemplate:
    def __init__(self, engine: AsyncEngine, source: str | None) -> None:
        """`source` is Jinja text, or None for the model's own template."""
        self._tokenizer, self._source = engine.tokenizer, source
        self._instruction = engine.info.default_prompt

    @staticmethod
    def find(engine: AsyncEngine, source: str | None) -> "PairTemplate | None":
        """The template that was given, or else the model's own if that was made for pairs."""
        template, classifier = PairTemplate(engine, source), engine.info.classifier
        if source is not None:
            text = template._render(query=_QUERY, document=_DOCUMENT)
            if _QUERY not in text or _DOCUMENT not in text:
                message = "a reranker's chat template must show the roles query and document"
                raise InvalidRequestError(message, "model")
            return template
        if not (template._shows(query=_QUERY, document=_DOCUMENT) and classifier):
            return None
        # Many classifiers keep their base's template for chat, which shows any role.
        return template if classifier.templated or not template._shows(user=_CHAT) else None

    def encode(self, query: str, document: str) -> list[int]:
        """As in vLLM, a given template gets the tokenizer's markers too, but no second BOS."""
        text = self._render(query=query, document=document)
        bos = self._tokenizer.pretrained.bos_token
        adds = self._source is not None and not (bos and text.startswith(bos))
        return self._tokenizer.encode(text, add_special_tokens=adds, param="documents")

    def _shows(self, **contents: str) -> bool:
        try:
            text = self._render(**contents)
        except InvalidRequestError:
            return False
        return all(content in text for content in contents.values())

    def _render(self, **contents: str) -> str:
        """Each keyword is a message's role."""
        contents = {"system": self._instruction} | contents if self._instruction else contents
        messages = [{"role": role, "content": content} for role, content in contents.items()]
        try:
            text: str = self._tokenizer.pretrained.apply_chat_template(
                messages, chat_template=self._source, tokenize=False
            )
        except Exception as error:  # a template can raise anything
            message = f"the chat template failed on a query and a document: {one_line(error)}"
            raise InvalidRequestError(message, "documents") from error
        return text
