"""Editing, retrying and deleting in the playground."""

import pytest
from playwright.sync_api import expect

from tests.web.visitor import CHAT, hold


def said(request):
    return [message["content"] for message in request["messages"]]


def chatting(visit, *questions):
    """Returns the visitor, and the reply to each question."""
    visitor = visit()
    visitor.page.get_by_label("Format Markdown").uncheck()
    return visitor, [visitor.ask(question)[0] for question in questions]


@pytest.mark.slow
def test_an_edit_and_a_retry_are_versions_that_each_keep_what_followed(visit):
    visitor, replies = chatting(visit, "One", "Two", "Three")
    page, questions = visitor.page, visitor.page.locator(".question")
    editor = page.get_by_label("Edited message")
    visitor.button("Edit message").nth(1).click()
    editor.fill("Never mind")
    editor.press("Escape")
    expect(questions).to_have_text(["One", "Two", "Three"])

    visitor.button("Edit message").nth(1).click()
    expect(editor).to_have_value("Two")
    editor.fill("Deux")
    editor.press("Enter")
    expect(questions).to_have_text(["One", "Deux"])
    edited = visitor.reply()
    visitor.set({"Seed": 8})
    visitor.button("Retry reply").last.click()
    assert visitor.reply() != edited
    assert said(visitor.requests[3]) == said(visitor.requests[4]) == ["One", replies[0], "Deux"]

    page.reload()
    expect(page.locator(".versions:visible")).to_have_text("‹3/3›")
    visitor.button("Previous version").click()
    assert visitor.choices.locator(".text").all_text_contents() == edited
    page.keyboard.press("Enter")
    expect(questions).to_have_text(["One", "Two", "Three"])
    visitor.ask("Four")
    assert said(visitor.requests[5])[1::2] == replies


def test_a_deleted_message_or_reply_leaves_the_request_and_can_be_brought_back(visit):
    visitor, replies = chatting(visit, "One", "Two", "Three")
    questions, texts = visitor.page.locator(".question"), visitor.page.locator(".text")
    visitor.button("Delete message").first.click()
    expect(questions).to_have_text(["Two", "Three"])
    visitor.button("Undo").click()
    assert texts.all_text_contents() == replies

    visitor.button("Delete message").nth(1).click()
    visitor.button("Delete reply").first.click()
    expect(questions).to_have_text(["One", "Three"])
    visitor.ask("Four")
    assert said(visitor.requests[-1]) == ["One\n\nThree", replies[2], "Four"]
    expect(visitor.button("Undo")).to_be_hidden()

    visitor.button("Delete reply").last.click()
    visitor.button("Retry reply").last.click()
    visitor.reply()
    assert visitor.requests[-1] == visitor.requests[-2]
    expect(visitor.page.locator(".versions:visible")).to_have_count(0)


@pytest.mark.slow
def test_an_edit_or_a_retry_that_gets_no_answer_loses_nothing(visit):
    visitor, replies = chatting(visit, "One", "Two")
    page, editor = visitor.page, visitor.page.get_by_label("Edited message")
    visitor.button("Edit message").first.click()
    editor.fill("~" * 2100)
    visitor.button("Save and send").click()
    expect(visitor.alert).to_contain_text("2048")
    expect(editor).to_have_value("~" * 2100)
    visitor.button("Cancel").click()

    hold(page)
    with page.expect_request(CHAT):
        visitor.button("Retry reply").first.click()
    expect(visitor.button("Delete message")).to_have_count(0)
    page.reload()
    expect(page.locator(".question")).to_have_text(["One", "Two"])
    assert page.locator(".text").all_text_contents() == replies
    expect(visitor.message).to_have_value("")
