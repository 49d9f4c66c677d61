"""How many of a folder's JSON schemas the server serves, and whether its replies fit them.

    python -m benchmarks.schemas FOLDER [MODEL] [--count 300] [--seed 0]

Each schema is a `response_format` that is not strict. The model's quality does not matter: the
closing marks are favoured so that replies end. It fails on a 5xx, on a reply that breaks a keyword
that its header does not name, or if the header names `type`, `required` or `enum`.
"""

import argparse
import json
import random
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import httpx
import jsonschema  # type: ignore[import-untyped]
from referencing import Registry
from referencing.exceptions import Unresolvable

from benchmarks.serving import own_server

HEADER = "x-schema-passed-over"
NEVER_PASSED_OVER = {"type", "required", "enum"}


def violations(text: str, schema: Any, passed_over: set[str]) -> list[str]:
    """Where the text breaks the schema, with the keywords that were passed over switched off."""
    draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    checks = {keyword: lambda *_: () for keyword in passed_over - {"$ref"}}
    if "oneOf" in passed_over:  # the reply must still fit a branch
        checks["oneOf"] = draft.VALIDATORS["anyOf"]
    if isinstance(schema, dict):  # or a `$ref` to the root would bring back the whole draft
        schema = {key: value for key, value in schema.items() if key != "$schema"}
    validator = jsonschema.validators.extend(draft, checks)(schema, registry=Registry())
    try:
        errors = validator.iter_errors(json.loads(text))
        return [f"{error.validator} at {error.json_path}" for error in errors]
    except Unresolvable:
        return [] if "$ref" in passed_over else ["$ref"]


def closing_bias(http: httpx.Client) -> dict[int, float]:
    bias = {}
    for mark, strength in {'"': 7.0, "}": 4.0, "]": 4.0, ",": 4.0}.items():
        reply = http.post("/tokenize", json={"prompt": mark, "add_special_tokens": False})
        bias[reply.json()["tokens"][-1]] = strength
    return bias


def measure(http: httpx.Client, paths: list[Path], choices: int, max_tokens: int) -> bool:
    counts, keywords, bias = Counter[str](), Counter[str](), closing_bias(http)
    for seed, path in enumerate(paths):
        schema = json.loads(path.read_text(encoding="utf-8-sig"))
        body = {
            "messages": [{"role": "user", "content": "Give an example as JSON."}],
            "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
            **{"n": choices, "seed": seed, "temperature": 1, "max_tokens": max_tokens},
            "logit_bias": bias,
        }
        reply = http.post("/v1/chat/completions", json=body)
        if not reply.is_success:
            counts["5xx" if reply.is_server_error else "refused"] += 1
            print(f"{path.name}: {reply.status_code} {reply.json()['error']['message'][:200]}")
            continue
        passed_over = set(filter(None, reply.headers.get(HEADER, "").split(", ")))
        keywords.update(passed_over)
        counts.update({"served": 1, "whole": not passed_over})
        for choice in reply.json()["choices"]:
            if choice["finish_reason"] == "stop":
                broken = violations(choice["message"]["content"], schema, passed_over)
                counts.update({"finished": 1, "invalid": bool(broken)})
                if broken:
                    print(f"{path.name}: breaks {broken[0]}: {choice['message']['content'][:200]}")
    for name, label in (("served", "served"), ("whole", "with nothing passed over")):
        print(f"{label}: {counts[name]} of {len(paths)} ({counts[name] / len(paths):.1%})")
    print(f"5xx: {counts['5xx']}")
    print(f"replies that finished: {counts['finished']}, of which invalid: {counts['invalid']}")
    print("passed over:", ", ".join(f"{word} {count}" for word, count in keywords.most_common()))
    return not (counts["5xx"] or counts["invalid"] or keywords.keys() & NEVER_PASSED_OVER)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="searched for .json files, at any depth")
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--choices", type=int, default=2)
    parser.add_argument("--max-tokens", type=int, default=400)
    options = parser.parse_args()
    if not (paths := sorted(options.folder.rglob("*.json"))):
        parser.error(f"{options.folder} holds no .json file")
    paths = random.Random(options.seed).sample(paths, min(options.count, len(paths)))
    with (
        own_server([options.model]) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=600) as http,
    ):
        sys.exit(not measure(http, paths, options.choices, options.max_tokens))


if __name__ == "__main__":
    main()
