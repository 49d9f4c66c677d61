"""Answers a question from a few notes: embed, rerank, then chat.

uvicorn --app-dir docs/examples answers:app
curl 'http://127.0.0.1:8000/answer?question=What+turns+the+wheel%3F'
"""

import os

import numpy as np
from fastapi import FastAPI

from headrace import Engine, SamplingParams

NOTES = [
    "A headrace is the channel that carries water to a water wheel.",
    "A tailrace carries the water away after it has left the wheel.",
    "Millstones are dressed with furrows, which cut the grain.",
    "The miller kept a sixteenth of the flour as his fee.",
]

embedder = Engine("sentence-transformers/all-MiniLM-L6-v2")
reranker = Engine("cross-encoder/ms-marco-MiniLM-L6-v2")
writer = Engine(os.environ.get("CHAT_MODEL", "HuggingFaceTB/SmolLM2-360M-Instruct"))
vectors = np.stack(embedder.embed(NOTES))
app = FastAPI()


@app.get("/answer")
def answer(question: str) -> dict[str, str]:
    """FastAPI runs this in its threads, and their calls share each engine's batch."""
    (asked,) = embedder.embed([question])
    nearest = [NOTES[index] for index in np.argsort(-vectors @ asked)[:3]]
    note = reranker.rerank(question, nearest)[0].text
    messages = [{"role": "user", "content": f"{note}\n\n{question}"}]
    (reply,) = writer.chat(messages, SamplingParams(temperature=0, max_tokens=32))
    return {"note": note, "answer": reply.text}
