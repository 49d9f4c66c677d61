"""The playground loses nothing that was typed, and shows nothing stale."""

import pytest
from playwright.sync_api import expect

from tests.web.visitor import CHAT, KEY, PHONE, hold


def test_a_reload_keeps_the_chat_the_settings_and_the_draft(visit):
    visitor = visit()
    page = visitor.page
    page.get_by_label("Format Markdown").uncheck()
    visitor.set({"System prompt": "Be brief.", "Choices": 2, "Temperature slider": 1.5})
    shown = visitor.ask("Hello")
    page.get_by_label("Choice 2").check()
    visitor.message.fill("Go on")
    tokens = page.locator(".token").count()
    page.reload()

    expect(visitor.message).to_have_value("Go on")
    expect(page.get_by_label("Temperature slider")).to_have_value("1.5")
    assert visitor.choices.locator("> .text").all_text_contents() == shown
    assert page.locator(".token").count() == tokens > 0
    visitor.ask("Go on")
    first, second = visitor.requests
    more = [{"role": "assistant", "content": shown[1]}, {"role": "user", "content": "Go on"}]
    assert second == first | {"messages": first["messages"] + more}


def test_the_first_stored_format_opens_and_a_full_storage_is_announced(visit):
    visitor = visit()
    page = visitor.page
    visitor.restore("session-v1.json")
    expect(page.locator(".text")).to_have_text(["Hi", "Hm", "Yes"])
    expect(page.locator(".ending")).to_have_text(["Finished", "Interrupted"])
    expect(page.locator(".token")).to_have_attribute("data-level", "2")
    expect(page.get_by_label("System prompt")).to_have_value("Be brief.")
    expect(visitor.message).to_have_value("And then?")

    page.evaluate("() => { Storage.prototype.setItem = () => { throw new Error('full') } }")
    page.get_by_label("Choice 1").check()
    expect(page.get_by_text("a reload will lose it")).to_be_visible()


def test_the_first_formats_cleared_chat_and_unanswered_message_come_back(visit):
    visitor = visit()
    visitor.restore("session-v1-cleared.json")
    expect(visitor.message).to_have_value("Unanswered\n\nDraft")
    expect(visitor.page.locator(".turn")).to_have_count(0)
    visitor.button("Undo").click()
    expect(visitor.page.locator(".question, .text")).to_have_text(["One", "1", "Two", "2"])


def test_the_second_stored_format_opens(visit):
    visitor = visit()
    page, shown = visitor.page, visitor.page.locator(".question, .text, .hint:not(:empty)")
    visitor.restore("session-v2.json")
    expect(shown).to_have_text(["Edited", "Second", "A hint."])
    expect(visitor.message).to_have_value("Unanswered\n\nDraft")
    expect(page.locator("#attachments img")).to_have_js_property("naturalWidth", 1)
    visitor.button("Previous version").click()
    expect(shown).to_have_text(["Hello", "First"])
    expect(page.locator(".message img")).to_have_js_property("naturalWidth", 1)
    visitor.button("Undo").click()
    expect(shown).to_have_text(["Edited", "Second", "A hint.", "No reply"])


def test_a_reload_in_mid_reply_is_no_failure_and_says_what_to_do(visit, steps):
    visitor = visit()
    page = visitor.page
    visitor.dictate("abcdefghij")
    visitor.send("Go")
    steps.release(4)
    expect(page.locator(".text")).to_have_text("abcd")
    page.reload()
    expect(page.locator(".ending")).to_have_text("Interrupted")
    expect(page.locator(".text")).to_have_text("abcd")
    expect(page.locator(".hint")).to_contain_text("Retry")
    expect(visitor.alert).to_be_hidden()
    steps.release(100)
    visitor.button("Retry reply").click()
    assert visitor.reply() == ["abcdefghij"]


def test_an_unanswered_message_comes_back_ahead_of_the_draft(visit):
    visitor = visit()
    page, held = visitor.page, hold(visitor.page)
    refusal = {"status": 429, "json": {"error": {"message": "Busy."}}}
    for ending in [
        lambda: held[0].fulfill(**refusal),
        visitor.button("Stop").click,
        visitor.button("New chat").click,
        page.reload,
    ]:
        with page.expect_request(CHAT):
            visitor.send("First")
        visitor.message.fill("second")
        ending()
        expect(visitor.message).to_have_value("First\n\nsecond")
        expect(page.locator(".turn")).to_have_count(0)


def test_a_choice_is_fixed_while_a_message_goes_on_from_it(visit):
    visitor = visit()
    visitor.set({"Choices": 3})
    visitor.ask("Hello")
    pickers = visitor.page.locator(".turn").first.get_by_role("radio")
    pickers.nth(1).check()
    hold(visitor.page)
    visitor.send("Go on")
    expect(pickers.nth(2)).to_be_disabled()
    visitor.button("Stop").click()
    expect(pickers.nth(2)).to_be_enabled()
    expect(pickers.nth(1)).to_be_checked()


def test_a_slip_of_the_hand_loses_nothing(visit):
    visitor = visit()
    page, questions = visitor.page, visitor.page.locator(".question")
    visitor.message.fill("My draft")
    visitor.button("Why do rivers meander?").click()
    expect(page.get_by_role("status")).to_have_text("Done")
    expect(visitor.message).to_have_value("My draft")

    held = hold(page)
    with page.expect_request(CHAT):
        visitor.button("Send").dblclick()
    expect(visitor.button("Stop")).to_be_visible()
    held[0].continue_()
    expect(page.get_by_role("status")).to_have_text("Done")

    visitor.button("New chat").dblclick()
    expect(questions).to_have_count(0)
    page.reload()
    visitor.button("Undo").click()
    expect(questions).to_have_text(["Why do rivers meander?", "My draft"])
    expect(visitor.button("Undo")).to_be_hidden()


def test_a_corrected_key_clears_the_banner(visit):
    visitor = visit(key="wrong")
    visitor.send("Hello")
    expect(visitor.alert).to_have_text("The API key was not accepted")
    visitor.set({"API key": KEY})
    expect(visitor.alert).to_be_hidden()


def test_on_a_phone_a_wrong_key_is_in_sight_and_escape_only_closes_the_settings(visit, steps):
    visitor = visit(key=None, **PHONE)
    page, settings = visitor.page, visitor.page.get_by_role("form", name="Settings")
    error = settings.get_by_text("The API key was not accepted")
    visitor.button("Settings").tap()
    visitor.set({"API key": "wrong"})
    visitor.dictate("abcdefghij")
    visitor.button("Settings").tap()
    visitor.send("Hello")
    expect(error).to_be_in_viewport(ratio=1)
    visitor.set({"API key": KEY})
    expect(error).to_be_hidden()

    visitor.button("Settings").tap()
    visitor.send("Hello")
    steps.release(4)
    expect(page.locator(".text")).to_have_text("abcd")
    visitor.button("Settings").tap()
    page.keyboard.press("Escape")
    expect(settings).to_be_hidden()
    steps.release(2)
    expect(page.locator(".text")).to_have_text("abcdef")
    page.keyboard.press("Escape")
    expect(page.locator(".ending")).to_have_text("Stopped")


def test_the_banner_of_a_fault_goes_when_the_server_is_back(visit, server, monkeypatch):
    visitor = visit()
    page = visitor.page
    page.clock.install()
    with monkeypatch.context() as patch:
        patch.setattr(server.gateway.models, "draining", True)
        visitor.send("Hello")
        expect(visitor.alert).to_contain_text("shutting down")
        with page.expect_response("**/ready"):
            page.clock.fast_forward(10_000)
        expect(visitor.alert).to_be_visible()
    expect(visitor.alert).to_be_hidden()
    expect(visitor.message).to_have_value("Hello")

    hold(page, "**/ready")
    page.route(CHAT, lambda route: route.fulfill(body=""))  # as when the server is killed
    visitor.send("Hello")
    expect(visitor.alert).to_contain_text("closed before")
    with page.expect_request("**/ready"):
        page.clock.fast_forward(10_000)
    page.unroute("**/ready")
    expect(visitor.alert).to_be_hidden()


def test_the_header_follows_a_restart_under_another_name(visit, server, monkeypatch):
    visitor = visit()
    page, name = visitor.page, visitor.page.locator("#model")
    expect(name).to_have_text("tiny")
    page.route("**/metrics", lambda route: route.abort())
    expect(visitor.alert).to_have_text("The server cannot be reached.")
    monkeypatch.setattr(server.served, "names", ("other",))
    page.unroute("**/metrics")
    expect(name).to_have_text("other")
    expect(visitor.alert).to_be_hidden()


@pytest.mark.slow
def test_a_frozen_server_is_announced(visit):
    visitor = visit()
    expect(visitor.page.locator("#running")).to_have_text("0")
    hold(visitor.page, "**/metrics")
    expect(visitor.alert).to_have_text("The server is not answering.")
    visitor.page.unroute("**/metrics")
    expect(visitor.alert).to_be_hidden()


def test_going_back_keeps_the_settings_consistent(visit, server):
    visitor = visit()
    visitor.page.get_by_label("Colour tokens").uncheck()
    visitor.page.goto(f"{server.url}/static/icon.svg")
    visitor.page.go_back()
    visitor.ask("Hello")
    assert not visitor.requests[0].keys() & {"logprobs", "top_logprobs"}
