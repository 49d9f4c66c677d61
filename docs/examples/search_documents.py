"""Answers a question from a folder of text files, with LangChain and one Headrace server.

pip install langchain-openai numpy
headrace serve --config docs/examples/models.yaml
python docs/examples/search_documents.py FOLDER "QUESTION"
"""

import os
import sys
from pathlib import Path

import httpx
from langchain_core.documents import Document
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

URL = os.environ.get("HEADRACE_URL", "http://127.0.0.1:8000") + "/v1"
KEY = os.environ.get("HEADRACE_API_KEY", "none")


def index(folder: Path) -> InMemoryVectorStore:
    paragraphs = [
        Document(text, metadata={"file": path.name})
        for path in sorted([*folder.glob("*.txt"), *folder.glob("*.md")])
        for text in path.read_text("utf-8-sig").split("\n\n")
        if text.strip()
    ]
    # Or it would send the ids of OpenAI's tokenizer.
    embeddings = OpenAIEmbeddings(
        model="embed", base_url=URL, api_key=KEY, check_embedding_ctx_length=False
    )
    return InMemoryVectorStore.from_documents(paragraphs, embeddings)


def rerank(question: str, found: list[Document], count: int) -> list[Document]:
    texts = [each.page_content for each in found]
    reply = httpx.post(
        f"{URL}/rerank",
        headers={"Authorization": f"Bearer {KEY}"},
        json={"model": "rerank", "query": question, "documents": texts, "top_n": count},
        timeout=60,
    )
    return [found[each["index"]] for each in reply.raise_for_status().json()["results"]]


def answer(question: str, sources: list[Document]) -> str:
    context = "\n\n".join(each.page_content for each in sources)
    chat = ChatOpenAI(model="chat", base_url=URL, api_key=KEY, temperature=0, max_tokens=100)
    return chat.invoke(f"{context}\n\nAnswer from the text above: {question}").text


if __name__ == "__main__":
    folder, question = sys.argv[1:]
    sources = rerank(question, index(Path(folder)).similarity_search(question, k=20), count=2)
    print(answer(question, sources))
    print("From:", ", ".join(each.metadata["file"] for each in sources))
