"""Serves a tiny model that says the given replies in turn. Runs in the project's environment.

Takes a folder, and the replies as JSON. Prints its address, serves until its input is closed, and
then prints the prompts that it was given.
"""

import json
import sys

from tests.app.chatting import saying
from tests.app.live import LiveServer
from tests.tiny import save_llama

CONTEXT = 65_536  # a token is a byte here, and Codex opens with tens of thousands


def main(folder, replies):
    save_llama(folder, max_position_embeddings=CONTEXT, num_hidden_layers=1)
    with LiveServer(folder, served_model_name="scripted", kv_cache_tokens=2 * CONTEXT) as server:
        prompts, submit = [], server.engine.submit

        def record(given, *rest):
            prompts.append(server.engine.tokenizer.decode(given[0].token_ids))
            return submit(given, *rest)

        server.engine.submit = record
        with saying(server, *json.loads(replies)):
            print(server.url, flush=True)
            sys.stdin.read()
    print(json.dumps(prompts))


if __name__ == "__main__":
    main(*sys.argv[1:])
