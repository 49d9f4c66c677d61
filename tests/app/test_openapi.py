"""Requests generated from our own OpenAPI description, valid and not, never get a 5xx."""

import re
from collections import Counter
from pathlib import Path

import hypothesis
import pytest
import schemathesis

from tests.app.live import LiveServer

# Few generated bodies get past the first check, so each is also sent on top of one that would.
WORKING = {
    "model": None,
    "prompt": "a",
    "input": "a",
    "messages": [{"role": "user", "content": "a"}],
    "tokens": [5],
    "max_tokens": 2,
    "max_output_tokens": 2,
}
# Their bodies are those of /v1/responses, or its items, which are slow to generate.
LIKE_RESPONSES = ("/v1/responses/", "/v1/conversations")


@pytest.fixture(scope="module")
def server(tiny_llama):
    with LiveServer(tiny_llama, max_model_len=128, max_n=4) as server:
        yield server


def test_the_description_has_our_errors_and_the_manual_has_its_routes(server):
    page = (Path(__file__).parents[2] / "docs/api.md").read_text("utf-8")
    for path, methods in server.http.get("/openapi.json").json()["paths"].items():
        assert f"`{re.sub(r'{.+}', '{id}', path)}`" in page
        assert all(m["responses"].keys() == {"200", "4XX", "5XX"} for m in methods.values())


@pytest.mark.parametrize("examples", [6, pytest.param(60, marks=pytest.mark.slow)])
@pytest.mark.timeout(1800)
def test_generated_requests_get_no_5xx(server, examples):
    schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
    statuses = Counter()

    def check(reply):
        statuses[reply.status_code] += 1
        assert reply.status_code < 500, reply.text
        assert not re.search(r'^data: \{"(type":"error|error)"', reply.text, re.MULTILINE)

    @hypothesis.seed(0)
    @hypothesis.settings(
        max_examples=examples,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(data=hypothesis.strategies.data())
    def send(cases, data):
        case = data.draw(cases)
        check(case.call(base_url=server.url, timeout=120))
        for name, value in case.body.items() if isinstance(case.body, dict) else ():
            if name in declared(case.operation):
                known = declared(case.operation)  # a Response would refuse `prompt`
                case.body = {n: v for n, v in WORKING.items() if n in known} | {name: value}
                check(case.call(base_url=server.url, timeout=120))

    def declared(operation):
        reference = operation.definition.raw["requestBody"]["content"]["application/json"]["schema"]
        name = re.search(r"schemas/(\w+)", str(reference))[1]
        return schema.raw_schema["components"]["schemas"][name]["properties"]

    for result in schema.get_all_operations():
        operation = result.ok()
        if examples < 60 and operation.body and operation.path.startswith(LIKE_RESPONSES):
            continue
        modes = list(schemathesis.GenerationMode) if operation.body else []
        for mode in modes or [schemathesis.GenerationMode.POSITIVE]:
            send(operation.as_strategy(generation_mode=mode))
    assert min(statuses[200], statuses[400]) > 4 * examples, statuses
    server.wait_idle()
