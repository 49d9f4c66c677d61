"""Replies as Markdown, a long card of alternatives, and the narrowest screen."""

import json

from playwright.sync_api import expect

from tests.web.visitor import CHAT, KEY

CODE = 'def f(*a, **b):\n\n    return "<b>" * 2  # ' + "long " * 12
REPLY = f"""## Plan
Use **bold *and* more**, `a*b*c`, 2 * 3 * 4, snake_case_name and \\*stars\\*.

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
"""


def test_markdown_is_drawn_and_stays_text(visit):
    visitor = visit(permissions=["clipboard-read", "clipboard-write"])
    page, text = visitor.page, visitor.page.locator(".text")
    visitor.dictate(REPLY)
    visitor.ask("Go")
    for selector, expected in {
        "h4": ["Plan"],
        "> p": ["Use bold and more, a*b*c, 2 * 3 * 4, snake_case_name and *stars*."],
        "strong": ["bold and more"],
        "em": ["and"],
        "ol > li > p": ["One", "Two"],
        "ol ul li": ["inner"],
        "pre": [CODE],
        "blockquote": ["quoted"],
        "td": [" <i>1</i> ", " cat (http://127.0.0.1/c.png) "],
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


def test_text_drawn_as_it_streams_looks_like_text_drawn_at_once(visit):
    differing = visit().page.evaluate(
        """async (reply) => {
            const { Passage } = await import("./static/passage.js");
            const growing = new Passage();
            return [...reply].flatMap((character) => {
                const whole = new Passage();
                whole.text = growing.text += character;
                [whole, growing].forEach((passage) => passage.draw());
                return whole.node.isEqualNode(growing.node) ? [] : [whole.text];
            });
        }""",
        REPLY,
    )
    assert differing == []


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
