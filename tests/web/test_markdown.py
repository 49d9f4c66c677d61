"""Replies as Markdown, a long card of alternatives, and the narrowest screen."""

import json

import pytest
from playwright.sync_api import expect

from tests.web.visitor import CHAT, KEY, MARKDOWN, hold

CODE = 'def f(*a, **b):\n\n    return "<b>" * 2  # ' + "long " * 12
REPLY = f"""## Plan
Use **bold *and* more**, `a*b*c`, 2 * 3 * 4, snake_case_name and \\*stars\\*.
C:\\temp\\

1. One
   - inner
2. Two

```python
{CODE}
```
> quoted

| a | b |
|---|---|
| <i>1</i> | ![cat](http://127.0.0.1/c.png) |
|| 🦩 *é* |
| `a || b` | or |
"""


def test_markdown_is_drawn_and_stays_text(visit):
    visitor = visit(permissions=["clipboard-read", "clipboard-write"])
    page, text = visitor.page, visitor.page.locator(".text")
    visitor.dictate(REPLY)
    visitor.ask("Go")
    for selector, expected in {
        "h4": ["Plan"],
        "> p": ["Use bold and more, a*b*c, 2 * 3 * 4, snake_case_name and *stars*.\nC:\\temp\\"],
        "strong": ["bold and more"],
        "em": ["and", "é"],
        "ol > li": ["Oneinner", "Two"],
        "ol ul li": ["inner"],
        "pre": [CODE + "\n"],
        "blockquote": ["quoted"],
        "td": ["<i>1</i>", "cat (http://127.0.0.1/c.png)", "", "🦩 é", "a || b", "or"],
        ":is(a, img, b, i)": [],
    }.items():
        assert text.locator(selector).all_text_contents() == expected
    token = text.locator("pre .token").first
    assert "monospace" in token.evaluate("span => getComputedStyle(span).fontFamily")
    for button, copied in (("Copy code", CODE), ("Copy reply", REPLY)):
        visitor.button(button).click()
        assert page.evaluate("navigator.clipboard.readText()") == copied

    page.get_by_label("Format Markdown").uncheck()
    assert "".join(text.locator(".token").all_text_contents()) == REPLY


@pytest.mark.slow
def test_text_drawn_as_it_streams_looks_like_text_drawn_at_once(visit):
    differing = visit().page.evaluate(
        """async (reply) => {
            const { Passage } = await import("./static/passage.js");
            const drawn = async (passage, text) => {
                Object.assign(passage, { text, streaming: false }).draw();
                while (passage.node.ariaBusy) await new Promise(requestAnimationFrame);
                return passage.node;
            };
            const [growing, differing] = [new Passage(), []];
            for (let end = 4; end < reply.length + 13; end += 13) {
                const [text, whole] = [reply.slice(0, end), new Passage()];
                const [a, b] = await Promise.all([drawn(growing, text), drawn(whole, text)]);
                if (!a.isEqualNode(b)) differing.push(text);
            }
            return differing;
        }""",
        REPLY,
    )
    assert differing == []


def test_text_does_not_wait_for_its_formatting_and_only_its_end_is_sent_again(visit, steps):
    visitor = visit()
    page, text = visitor.page, visitor.page.locator(".text")
    start, end = "**a**\n\nb\n\nc\n\nd", " *e*"
    visitor.dictate(start + end)
    visitor.send("Go")
    steps.release(len(start))
    expect(text.locator("p")).to_have_text(["a", "b", "c", "d"])
    expect(text).not_to_have_attribute("aria-busy", "true")
    held = hold(page, MARKDOWN, times=1)
    with page.expect_request(MARKDOWN):
        steps.release(100)
    expect(text.locator("p")).to_have_text(["a", "b", "c", "d *e*"])
    assert held[0].request.post_data.startswith("c\n\nd")
    held[0].abort()  # and it is tried again
    expect(text.locator("em")).to_have_text("e")


@pytest.mark.slow
def test_a_huge_reply_is_shown_whole(visit):
    visitor = visit()
    said = f"*a* {'b' * 1000}\n\n" * 100 + ">" * 50 + " too deep"
    chunk = {"model": "tiny", "choices": [{"index": 0, "delta": {"content": said}}]}
    body = f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
    visitor.page.route(CHAT, lambda route: route.fulfill(body=body))
    [shown] = visitor.ask("Go")
    assert shown.count("b") == 100_000
    assert shown.endswith(">" * 50 + " too deep")
    assert visitor.page.locator("em").count() > 60


def test_twenty_alternatives_for_an_emoji_can_be_scrolled(visit):
    visitor = visit()
    page, card = visitor.page, visitor.page.get_by_role("tooltip")
    visitor.set({"Alternatives": 20})
    visitor.dictate("🦩")
    visitor.ask("Go")
    page.locator(".token").focus()
    page.keyboard.press("ArrowDown")
    assert card.evaluate("card => card.scrollTop") > 0
    card.hover()
    page.mouse.wheel(0, 5000)
    expect(card.get_by_role("listitem").last).to_be_in_viewport(ratio=0.9)


def test_nothing_overflows_320_pixels(visit):
    visitor = visit(key=None, viewport={"width": 320, "height": 600})
    page = visitor.page
    visitor.button("Settings").click()
    visitor.set({"API key": KEY})
    visitor.button("Settings").click()
    chunk = {"model": "tiny", "choices": [{"index": 0, "delta": {"content": REPLY}}]}
    body = f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
    page.route(CHAT, lambda route: route.fulfill(body=body))
    visitor.ask("Go")
    page.route(CHAT, lambda route: None)
    visitor.send("More")
    expect(visitor.button("Stop")).to_be_visible()
    for selector in ("html", "header", "#scroller", ".actions"):
        assert page.locator(selector).evaluate("node => node.scrollWidth <= node.clientWidth")
