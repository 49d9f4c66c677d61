# headrace serve --config docs/examples/models.yaml
models:
  chat: {model: HuggingFaceTB/SmolLM2-135M-Instruct, max-model-len: 8K}
  embed: {model: sentence-transformers/all-MiniLM-L6-v2, truncate-embeddings: true}
  rerank: {model: cross-encoder/ms-marco-MiniLM-L6-v2}
