import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from headrace.app.errors import ApiError
from headrace.app.gateway.keys import Keyring
from headrace.app.gateway.quotas import Allowance, Quota
from headrace.engine.errors import StartupError
from tests.app.chatting import ASK, CHAT
from tests.app.completing import accepted, bearer, complete, error_of, held, post
from tests.app.live import wait_until

VERSION_1 = Path(__file__).with_name("keys-v1.toml")
WEB, NIGHTLY, PLAIN = map(bearer, ("sk-web-4f9d2c", "sk-nightly-81b7", "sk-plain"))
ENTRY = '[[key]]\nname = "a"\nkey = "sk-secret"\n'
A, B = bearer("sk-secret"), bearer("sk-other")


@pytest.fixture
def keys_file(tmp_path):
    """The key A with the given lines, and B with none."""

    def write(lines=""):
        (file := tmp_path / "keys.toml").write_text(
            f'{ENTRY}{lines}\n[[key]]\nname = "b"\nkey = "sk-other"\n'
        )
        return file

    return write


@pytest.mark.parametrize("as_on_windows", [False, True])
def test_a_version_1_file_opens(tmp_path, as_on_windows):
    data = VERSION_1.read_bytes()
    (file := tmp_path / "keys.toml").write_bytes(
        b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n") if as_on_windows else data
    )
    ring = Keyring(file=file)
    keys = [ring.authenticate(headers) for headers in (WEB, NIGHTLY, PLAIN)]
    assert [(k.name, k.weight) for k in keys] == [("web", 3), ("nightly café", 0.5), ("plain", 1)]
    limits = {name: value for name, value in keys[0].quota.headers().items() if "-limit-" in name}
    assert limits == {
        "x-ratelimit-limit-requests": "600",
        "x-ratelimit-limit-tokens": "200000",
        "x-ratelimit-limit-concurrent": "16",
    }
    assert keys[2].quota.headers() == {}


SAME_SECRET = f'[[key]]\nname = "b"\nsha256 = "{hashlib.sha256(b"sk-secret").hexdigest().upper()}"'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", r"at least one \[\[key\]\]"),
        ('key = "sk-secret"', r"at least one \[\[key\]\]"),
        (ENTRY.replace("[[key]]", "[[keys]]"), r"at least one \[\[key\]\]"),
        (ENTRY.replace('"sk-secret"', "sk-secret"), "not valid TOML.*line 3"),
        (ENTRY.replace('name = "a"', ""), "key 1 name"),
        (ENTRY.replace('"a"', '"anonymous"'), "reserved"),
        (ENTRY.replace("sk-secret", "sk-secret\u00a0"), "printable ASCII"),
        (ENTRY.replace("key =", "sha256 ="), "key 1 sha256"),
        ('[[key]]\nname = "a"', "either key or sha256"),
        (ENTRY + "request_per_minute = 5", "key 1 request_per_minute"),
        (ENTRY + "max_concurrent = 0", "max_concurrent.*greater than 0"),
        (ENTRY + 'weight = "3"', "weight.*without quotes"),
        (ENTRY + "weight = nan", "weight"),
        (ENTRY * 2, "two keys are named 'a'"),
        (ENTRY + SAME_SECRET, "'a' and 'b' are the same"),
    ],
)
def test_a_faulty_file_names_the_cause_and_never_the_key(tmp_path, text, cause):
    (file := tmp_path / "keys.toml").write_text(text, "utf-8")
    with pytest.raises(StartupError, match=cause) as error:
        Keyring(file=file)
    assert "sk-secret" not in str(error.value)


def test_an_unreadable_file_or_an_empty_key_never_leaves_the_server_open(tmp_path):
    with pytest.raises(StartupError, match="No such file"):
        Keyring(file=tmp_path / "absent.toml")
    (file := tmp_path / "keys.toml").write_text(ENTRY, "utf-16")
    with pytest.raises(StartupError, match="not UTF-8"):
        Keyring(file=file)
    with pytest.raises(StartupError, match="not empty"):
        Keyring(api_key="")


@pytest.mark.parametrize("public_metrics", [False, True])
def test_every_route_but_the_stated_ones_needs_a_key(serve, public_metrics):
    server = serve(keys=VERSION_1, public_metrics=public_metrics)
    described = server.http.get("/openapi.json", headers=PLAIN).json()["paths"]
    routes = [(method, path) for path, methods in described.items() for method in methods]
    routes += [("get", path) for path in ("/", "/static/main.js", "/openapi.json", "/nothing")]
    assert len(routes) > 20
    unguarded = {p for method, p in routes if server.http.request(method, p).status_code != 401}
    public = {"/health", "/ping", "/ready", "/", "/static/main.js"}
    assert unguarded == public | ({"/metrics"} if public_metrics else set())


def test_the_ways_to_send_a_key(serve):
    server = serve(keys=VERSION_1, api_key="sk-flag")
    assert complete(server)
    for headers in (NIGHTLY, {"authorization": "bearer  sk-plain"}):
        assert complete(server, headers)
    assert complete(server, bearer("none") | {"x-api-key": "sk-plain"})
    digest = hashlib.sha256(b"sk-nightly-81b7").hexdigest()
    for value in ("", "Bearer", "sk-plain", "Basic sk-plain", "Bearer sk-plai", f"Bearer {digest}"):
        reply = post(server, {"authorization": value}, stream=True)
        assert error_of(reply, 401)["code"] == "invalid_api_key"
        assert reply.headers["www-authenticate"] == "Bearer"
    with pytest.raises(openai.AuthenticationError) as error:
        server.openai("sk-mistyped").models.list()
    assert "sk-mistyped" not in error.value.response.text


def test_requests_per_minute(serve, keys_file):
    server = serve(keys=keys_file("requests_per_minute = 1"))
    served = post(server, A)
    assert (served.status_code, served.headers["x-ratelimit-remaining-requests"]) == (200, "0")
    with pytest.raises(openai.RateLimitError) as refused:
        server.openai("sk-secret").completions.create(model=server.model, prompt="a", stream=True)
    headers = refused.value.response.headers
    assert (refused.value.code, headers["x-ratelimit-limit-requests"]) == (
        "requests_per_minute",
        "1",
    )
    reset = float(headers["x-ratelimit-reset-requests"].removesuffix("s"))
    assert 0 < reset <= int(headers["retry-after-ms"]) / 1000 + 0.001 <= 60.001
    assert "x-ratelimit-limit-requests" not in post(server, B).raise_for_status().headers
    assert server.http.get("/v1/models", headers=A).status_code == 200


def test_tokens_are_held_while_a_request_runs_and_then_charged_as_used(serve, ledger, keys_file):
    server = serve(ledger, keys=keys_file("tokens_per_minute = 60"))
    with held(ledger):
        first = accepted(server, A, max_tokens=400, logit_bias={5: 100}, stop_token_ids=[5])
        assert error_of(post(server, A), 429)["code"] == "tokens_per_minute"
    assert first.finish()[0] == 200
    assert complete(server, A, prompt="a" * 300)  # the first used 5 of its 404
    refused = post(server, A)
    assert error_of(refused, 429)["code"] == "tokens_per_minute"
    assert refused.headers["x-ratelimit-remaining-tokens"] == "0"
    assert 180 < int(refused.headers["retry-after"]) <= 250  # for a debt of 244 to 249


@pytest.mark.parametrize("limit", [{}, {"max_tokens": 1_000_000}])
def test_chats_sent_at_once_overdraw_the_quota_by_one_at_most(serve, ledger, keys_file, limit):
    server = serve(ledger, keys=keys_file("tokens_per_minute = 60"), max_model_len=256)
    body = {"messages": ASK, "ignore_eos": True} | limit
    with ThreadPoolExecutor(4) as pool, held(ledger):
        sent = [pool.submit(server.http.post, CHAT, json=body, headers=A) for _ in range(4)]
        wait_until(lambda: sum(each.done() for each in sent) == 3)
    served, *refused = sorted((each.result() for each in sent), key=lambda r: r.status_code)
    assert served.json()["usage"]["total_tokens"] == 256
    for reply in refused:
        assert error_of(reply, 429)["code"] == "tokens_per_minute"
        assert reply.headers["retry-after"] == "1"  # the first might have ended early


def test_what_a_batch_holds_keeps_out_its_next_line_and_no_live_request():
    quota = Quota(tokens_per_minute=600)
    settle = quota.hold(100_000, background=True)
    quota.check("tokens")
    assert 0 < quota.seconds_until_spare() < 1
    settle(100_000)
    with pytest.raises(ApiError, match="600 tokens per minute"):
        quota.check("tokens")


@pytest.mark.parametrize(
    ("given", "allowed"),
    [
        ({}, {"none"}),
        ({"api_key": "sk-flag"}, {"sk-flag"}),
        ({"api_key": "sk-flag", "keys": "admin = true"}, {"sk-secret"}),
    ],
)
def test_only_an_admin_changes_the_adapters(serve, keys_file, tmp_path, given, allowed):
    files = {"keys": keys_file(given["keys"])} if "keys" in given else {}
    server = serve(lora_dir=tmp_path, **given | files)
    secrets = allowed | ({"sk-flag", "sk-other"} if files else set())
    for path, passed in (("/v1/load_lora_adapter", 400), ("/v1/unload_lora_adapter", 404)):
        for secret in secrets:
            body = {"lora_name": "a", "lora_path": "absent"}
            reply = server.http.post(path, json=body, headers=bearer(secret))
            assert reply.status_code == (passed if secret in allowed else 403), reply.text


def test_metrics_show_other_keys_only_to_the_operator(serve, keys_file):
    server = serve(api_key="sk-flag", keys=keys_file("admin = true"))
    for secret, names in [
        ("sk-other", "b"),
        ("sk-secret", "a b default"),
        ("sk-flag", "a b default"),
    ]:
        text = server.http.get("/metrics", headers=bearer(secret)).text
        assert set(re.findall(r'\bkey="(.*?)"', text)) == set(names.split())
        assert "\nheadrace_generated_tokens_total " in text


@pytest.mark.parametrize(("body", "most"), [({}, 8), ({"window_tokens": 400}, 3)])
def test_one_key_cannot_take_all_the_room_for_sessions(serve, keys_file, body, most):
    server = serve(keys=keys_file(), max_sessions=16)

    def opened(key):
        replies = [server.http.post("/v1/sessions", json=body, headers=key) for _ in range(16)]
        assert error_of(replies[-1], 429)["code"] == "session_limit"
        return sum(reply.is_success for reply in replies)

    assert (opened(A), opened(B)) == (most, most // 2)


def test_a_place_among_the_concurrent_comes_back_however_a_call_ends(serve, ledger, keys_file):
    server = serve(ledger, keys=keys_file("max_concurrent = 1"))
    with held(ledger):
        first = accepted(server, A)
        assert error_of(post(server, A), 429)["code"] == "max_concurrent"
        other = accepted(server, B)
        first.leave()
    assert other.finish()[0] == 200
    for body, status in (({"n": 0}, 400), ({"stream": True}, 200), ({}, 200)):
        server.wait_idle()
        assert post(server, A, **body).status_code == status


def test_a_refusal_for_load_costs_no_quota(serve, ledger, keys_file):
    server = serve(ledger, keys=keys_file("requests_per_minute = 1"))
    with held(ledger):
        other = accepted(server, B)
        for _ in range(3):
            error_of(post(server, A | {"x-max-wait-ms": "0"}), 503)
    assert other.finish()[0] == 200
    server.wait_idle()
    assert complete(server, A)


def test_an_allowance_refills_evenly_up_to_a_minutes_worth():
    now = 0.0
    allowance = Allowance(120, lambda: now)
    allowance.spend(130)
    assert allowance.seconds_until(1) == 5.5
    now = 10.0
    assert allowance.level == 10
    now = 1000.0
    allowance.spend(-50)
    assert allowance.level == 120


def test_keys_share_no_prefix_and_no_stored_state(serve, keys_file):
    server = serve(keys=keys_file())
    usages = [complete(server, key, prompt="a" * 40)["usage"] for key in (A, B, A, B)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 0, 32, 32]
    for path in ("/v1/responses", "/v1/sessions"):
        made = server.http.post(path, json={"input": "a", "max_output_tokens": 2}, headers=A)
        stored = f"{path}/{made.json()['id']}"
        for method in ("get", "delete"):
            assert server.http.request(method, stored, headers=B).status_code == 404
            assert server.http.request(method, stored, headers=A).status_code == 200


def test_a_flood_does_not_take_another_keys_place_in_the_queue(serve, ledger, keys_file):
    server = serve(ledger, keys=keys_file(), max_num_seqs=2, max_queued_requests=2, max_wait=1e6)
    with held(ledger):
        flood = [accepted(server, A, max_tokens=100) for _ in range(4)]
        assert error_of(post(server, A), 503)["code"] == "queue_full"
        light = accepted(server, B)
        generations = [g for call in server.gateway.requests for g in call.generations]
    assert [request.finish()[0] for request in (light, *flood)] == [200] * 5
    assert min(generations, key=lambda generation: generation.ended_at).caller.tenant == "b"


def test_a_keys_weight_and_a_requests_priority_reach_the_engine(serve, ledger):
    server = serve(ledger, keys=VERSION_1, max_num_seqs=1, max_wait=1e6)
    with held(ledger):
        requests = [accepted(server, WEB, priority=priority) for priority in (-9, 5, -1, 0)]
        generations = [g for call in server.gateway.requests for g in call.generations]
    assert [request.finish()[0] for request in requests] == [200] * 4
    callers = [g.caller for g in sorted(generations, key=lambda g: g.first_token_at)]
    assert [(c.weight, c.priority) for c in callers] == [(3, -9), (3, -1), (3, 0), (3, 5)]
