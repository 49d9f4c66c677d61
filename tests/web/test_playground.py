"""The playground in headless Chromium, against a real server."""

import json
import math
import os
import re
import shutil
import subprocess

import httpx
import pytest
from playwright.sync_api import expect

from headrace.engine.worker.runner import Runner
from tests.web.visitor import CHAT, KEY, PHONE

MARKUP = "<img src=x onerror=alert(1)><b>bold</b> &amp; </div>"


def replay(server, request):
    """The choices that the API gives to the same request, not streamed."""
    body = request | {"stream": False, "stream_options": None}
    return server.http.post("/v1/chat/completions", json=body).raise_for_status().json()["choices"]


def texts(choices):
    return [choice["message"]["content"] for choice in choices]


def test_files_need_no_key_and_carry_the_policy(server):
    with httpx.Client(base_url=server.url, trust_env=False) as keyless:
        for path, kind in [("/", "text/html"), ("/static/main.js", "text/javascript")]:
            reply = keyless.get(path).raise_for_status()
            assert reply.headers["content-type"].startswith(kind)
            policy = reply.headers["content-security-policy"]
            assert "default-src 'none'" in policy
            assert "unsafe" not in policy
        for path in ["/static/missing.js", "/static/..%2F__init__.py"]:
            assert keyless.get(path).status_code == 404


def test_controls_reach_the_server_and_choices_stand_side_by_side(visit, server):
    visitor = visit()
    visitor.page.get_by_label("Format Markdown").uncheck()
    visitor.set({"Choices": 3, "Temperature slider": 1.5, "Top-p": "", "Top-k": 50, "Min-p": 0.01})
    visitor.set({"Repetition penalty": 1.1, "Stop strings": "END\n\n##", "System prompt": "Be."})
    shown = visitor.ask("Hello")

    assert visitor.requests == [
        {
            "messages": [
                {"role": "system", "content": "Be."},
                {"role": "user", "content": "Hello"},
            ],
            "n": 3,
            "max_completion_tokens": 12,
            "temperature": 1.5,
            "top_k": 50,
            "min_p": 0.01,
            "repetition_penalty": 1.1,
            "seed": 7,
            "stop": ["END", "##"],
            "logprobs": True,
            "top_logprobs": 5,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
    ]
    assert shown == texts(replay(server, visitor.requests[0]))
    assert len(set(shown)) == 3
    assert len({choice.bounding_box()["y"] for choice in visitor.choices.all()}) == 1

    visitor.page.get_by_label("Choice 2").check()
    visitor.page.get_by_label("Colour tokens").uncheck()
    assert all(visitor.ask("Go on"))
    assert visitor.requests[1]["messages"][2] == {"role": "assistant", "content": shown[1]}
    expect(visitor.choices.locator(".token")).to_have_count(0)

    visitor.button("New chat").click()
    visitor.ask("Afresh")
    assert visitor.requests[2]["messages"][1:] == [{"role": "user", "content": "Afresh"}]


def test_colours_and_alternatives_are_the_servers_by_pointer_and_by_keyboard(visit, server):
    visitor = visit()
    page, card = visitor.page, visitor.page.get_by_role("tooltip")
    letters = server.engine.tokenizer.encode("abcdefgh", add_special_tokens=False)
    steering = {"logit_bias": dict.fromkeys(letters, 50), "logprobs_mode": "processed"}
    visitor.add_to_requests(**steering)
    visitor.set({"Max tokens": 40})
    visitor.ask("Hello")
    scores = replay(server, visitor.requests[0] | steering)[0]["logprobs"]["content"]

    tokens = page.locator(".token")
    assert tokens.all_text_contents() == [score["token"] for score in scores]
    levels = tokens.evaluate_all("spans => spans.map(span => Number(span.dataset.level))")
    chances = [math.exp(score["logprob"]) for score in scores]
    assert levels == [sum(p < floor for floor in (0.8, 0.5, 0.2, 0.05)) for p in chances]
    tints = tokens.evaluate_all("spans => spans.map(s => getComputedStyle(s).backgroundColor)")
    assert len(set(tints)) == len(set(levels)) > 2

    def expect_card(score):
        top = score["top_logprobs"]
        listed = top if score["token"] in [entry["token"] for entry in top] else [*top, score]
        rows = [f"{entry['token']}{math.exp(entry['logprob']):.1%}" for entry in listed]
        expect(card.get_by_role("listitem")).to_have_text(rows)
        expect(card.locator("[aria-current] code")).to_have_text(score["token"])

    tokens.nth(5).hover()
    expect_card(scores[5])
    page.mouse.move(0, 0)
    expect(card).to_be_hidden()
    visitor.button("Retry reply").focus()
    for key, index in [("Shift+Tab", 0), ("ArrowRight", 1), ("End", -1), ("ArrowLeft", -2)]:
        page.keyboard.press(key)
        expect_card(scores[index])
    page.keyboard.press("Escape")
    expect(card).to_be_hidden()
    page.keyboard.press("Tab")
    expect(visitor.button("Retry reply")).to_be_focused()


def test_markup_stays_text_and_characters_stay_whole(visit):
    visitor = visit()
    said = f"{MARKUP}\n🦩鱻 é"
    visitor.dictate(said)
    assert visitor.ask(MARKUP) == [said]
    expect(visitor.page.locator(".question")).to_have_text(MARKUP)
    expect(visitor.page.locator("#transcript :is(img, b)")).to_have_count(0)
    assert visitor.page.locator(".token").all_text_contents() == list(said)
    visitor.page.get_by_text("🦩", exact=True).hover()
    chosen = visitor.page.get_by_role("tooltip").locator("[aria-current] code")
    expect(chosen).to_have_text([r"\xf0", r"\x9f", r"\xa6", r"\xa9"])


def test_tokens_of_a_stop_string_are_not_shown(visit):
    visitor = visit()
    visitor.page.get_by_label("Format Markdown").uncheck()
    visitor.dictate("one ST two STOP three")
    visitor.set({"Stop strings": "STOP"})
    assert visitor.ask("Count") == ["one ST two "]
    assert visitor.page.locator(".token").all_text_contents() == list("one ST two ")


def test_the_strip_follows_a_stream_and_stop_ends_the_work(visit, server, steps):
    visitor = visit()
    page, before = visitor.page, server.stats().generated_tokens
    visitor.dictate("abcdefghij" * 30)
    expect(page.locator("#running")).to_have_text("0")
    expect(page.locator("#throughput")).to_have_text("0")
    visitor.send("Go")
    steps.release(100)
    expect(page.locator("#throughput")).to_have_text(re.compile(r"^[1-9]\d*$"))
    expect(page.locator(".token")).to_have_count(100)
    expect(page.locator("#running")).to_have_text("1")
    expect(page.locator("#queued")).to_have_text("0")
    stats = server.stats()
    expect(page.locator("#cache")).to_have_text(f"{stats.used_blocks / stats.total_blocks:.1%}")

    visitor.button("Stop").click()
    expect(page.locator(".ending")).to_have_text("Stopped")
    expect(visitor.alert).to_be_hidden()
    expect(page.locator("#running")).to_have_text("0")
    steps.release(1000)
    server.wait_idle()
    assert server.stats().generated_tokens - before < 105
    expect(page.locator(".text")).to_have_text("abcdefghij" * 10)
    expect(visitor.button("Send")).to_be_visible()


def test_a_missing_key_is_asked_for_and_the_message_is_kept(visit):
    visitor = visit(key=None)
    page, field = visitor.page, visitor.page.get_by_label("API key")
    visitor.send("Hello")
    expect(visitor.alert).to_contain_text("key")
    expect(field).to_be_focused()
    expect(visitor.message).to_have_value("Hello")
    field.fill("clé")
    expect(page.locator("#model")).to_have_text("The API key was not accepted")
    field.fill(KEY)
    expect(page.locator("#model")).to_have_text("tiny")
    expect(page.locator("#running")).to_have_text("0")
    page.reload()
    expect(page.locator("#model")).to_have_text("tiny")
    assert KEY not in json.dumps([page.context.storage_state(), visitor.urls])


def test_refusals_and_failures_are_explained(visit, server, monkeypatch):
    visitor = visit()
    visitor.set({"Choices": 9})
    visitor.send("Hello")
    expect(visitor.page.get_by_label("Choices")).to_be_focused()
    assert visitor.requests == []
    visitor.set({"Choices": 1})
    expect(visitor.button("Attach an image")).to_be_hidden()
    visitor.drop(b"a picture")
    expect(visitor.alert).to_have_text("This model takes no images.")

    with monkeypatch.context() as patch:
        patch.setattr(server.gateway.models, "draining", True)
        visitor.send("Hello")
        expect(visitor.alert).to_contain_text(re.compile(r"shutting down.*Try again in \d s"))
    expect(visitor.page.locator(".turn")).to_have_count(0)

    visitor.dictate("abcdefghij")
    launch, launched = Runner._launch, []

    def fail_later(runner, step):
        launched.append(step)
        if len(launched) > 3:
            raise RuntimeError("injected")
        return launch(runner, step)

    monkeypatch.setattr(Runner, "_launch", fail_later)
    visitor.send("Hello")
    expect(visitor.page.locator(".ending")).to_have_text("Failed")
    expect(visitor.choices.locator(".text")).to_have_text("abc")
    expect(visitor.alert).to_be_visible()


def test_a_full_context_says_what_to_do(visit):
    visitor = visit()
    hint = visitor.page.locator(".hint").last
    visitor.add_to_requests(ignore_eos=True)
    visitor.ask("Hello")
    expect(hint).to_contain_text("raise Max tokens")
    visitor.send("~" * 2100)
    expect(visitor.alert).to_contain_text(re.compile("2048.*Shorten the message, delete earlier"))
    visitor.button("New chat").click()
    visitor.set({"Max tokens": 100})
    visitor.ask("~" * 2000)
    expect(hint).to_contain_text("The context of 2048 tokens is full. To go on, delete earlier")


def test_a_stream_cut_short_by_a_proxy_is_not_a_success(visit):
    visitor = visit()
    chunk = {"choices": [{"index": 0, "delta": {"reasoning_content": "Hm", "content": "Half"}}]}
    visitor.page.route(CHAT, lambda route: route.fulfill(body=f"data: {json.dumps(chunk)}\r\n\r\n"))
    visitor.send("Hello")
    expect(visitor.alert).to_contain_text("closed before")
    expect(visitor.choices.locator(".text")).to_have_text(["Hm", "Half"])
    expect(visitor.page.locator(".ending")).to_have_text("Interrupted")


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_copied_command_gets_the_same_reply(visit):
    visitor = visit(permissions=["clipboard-read", "clipboard-write"])
    visitor.page.get_by_label("Format Markdown").uncheck()
    shown = visitor.ask('It\'s "$HOME", `pwd` and \\n\n🦩')
    visitor.button("Copy as curl").click()
    expect(visitor.page.get_by_role("status")).to_have_text("Copied")
    command = visitor.page.evaluate("navigator.clipboard.readText()")
    assert KEY not in command

    variables = {"PATH": os.environ["PATH"], "HEADRACE_API_KEY": KEY}
    output = subprocess.check_output(["sh", "-c", command], env=variables)
    chunks = [json.loads(line[6:]) for line in output.splitlines() if line.startswith(b"data: {")]
    deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"]]
    assert ["".join(delta.get("content") or "" for delta in deltas)] == shown != [""]

    visitor.page.evaluate("delete Navigator.prototype.clipboard")  # as over plain HTTP
    visitor.button("Copy as curl").click()
    expect(visitor.page.get_by_role("dialog").get_by_role("textbox")).to_have_value(command)


def test_a_dark_phone(visit):
    visitor = visit(key=None, color_scheme="dark", **PHONE)
    page = visitor.page
    visitor.button("Settings").tap()
    visitor.set({"API key": KEY, "Choices": 2})
    visitor.dictate("w" * 120)
    visitor.button("Settings").tap()
    visitor.ask("Hello")
    page.locator(".token").last.tap()
    for part in [page.get_by_role("tooltip"), visitor.button("Send"), *visitor.choices.all()]:
        box = part.bounding_box()
        assert 0 <= box["x"] < box["x"] + box["width"] <= 360
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    def brightness():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return max(map(int, re.findall(r"\d+", colour)))

    assert brightness() < 50
    visitor.button("Switch between light and dark").tap()
    page.reload()
    assert brightness() > 200
