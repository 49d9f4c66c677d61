"""Input files, and batches driven through the OpenAI SDK."""

import json

from openai.types import Batch

from tests.app.live import wait_until

COMPLETIONS = "/v1/completions"
ENDED = ("completed", "failed", "expired", "cancelled")


def line(custom_id, url=COMPLETIONS, **body):
    if url == COMPLETIONS:
        body = {
            "prompt": f"Item {custom_id}",
            "max_tokens": 4,
            "ignore_eos": True,
            "seed": 1,
        } | body
    request = {"custom_id": str(custom_id), "method": "POST", "url": url, "body": body}
    return json.dumps(request).encode() + b"\n"


def lines(count, **body):
    return b"".join(line(index, **body) for index in range(count))


def upload(client, content, **options):
    return client.files.create(file=("in.jsonl", content), purpose="batch", **options)


def submit(client, content, endpoint=COMPLETIONS, **options):
    file = upload(client, content)
    return client.batches.create(
        input_file_id=file.id, endpoint=endpoint, completion_window="24h", **options
    )


def wait_for(client, batch, condition):
    wait_until(lambda: condition(client.batches.retrieve(batch.id)))
    text = client.batches.with_raw_response.retrieve(batch.id).text
    return Batch.model_validate_json(text, strict=True)


def ended(client, batch):
    return wait_for(client, batch, lambda now: now.status in ENDED)


def records(client, file_id):
    return list(map(json.loads, client.files.content(file_id).content.splitlines()))


def texts(answers):
    return [(a["custom_id"], a["response"]["body"]["choices"][0]["text"]) for a in answers]
