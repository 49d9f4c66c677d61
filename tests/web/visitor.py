"""Someone at the playground, and a record of what their browser did."""

import json
from pathlib import Path

from playwright.sync_api import expect

KEY = "sk-playground"
CHAT = "**/v1/chat/completions"
MARKDOWN = "**/playground/markdown"
PHONE = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}


class Visitor:
    def __init__(self, page, url, key):
        self.page, self.urls, self.faults, self.requests = page, [], [], []
        page.on("request", self._note_request)
        page.on("pageerror", lambda error: self.faults.append(str(error)))
        page.on("console", self._note_console)
        page.goto(url)
        self.message = page.get_by_role("textbox", name="Message", exact=True)
        self.choices = page.locator(".turn").last.locator(".choice")
        self.alert = page.get_by_role("alert")
        if key:
            self.set({"API key": key, "Max tokens": 12, "Seed": 7})

    def _note_request(self, request):
        self.urls.append(request.url)
        if request.url.endswith("/chat/completions"):
            self.requests.append(request.post_data_json)

    def _note_console(self, line):
        # The browser logs every refusal by the server; a broken policy reads differently.
        if line.type == "error" and "Failed to load resource" not in line.text:
            self.faults.append(line.text)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def set(self, fields):
        for label, value in fields.items():
            self.page.get_by_label(label, exact=True).fill(str(value))

    def send(self, text):
        self.message.fill(text)
        if self.page.evaluate("navigator.maxTouchPoints"):
            self.button("Send").tap()
        else:
            self.message.press("Enter")

    def ask(self, text):
        """Returns the text of each choice."""
        self.send(text)
        return self.reply()

    def reply(self):
        """Waits for the reply and its formatting, and returns the text of each choice."""
        expect(self.page.get_by_role("status")).to_have_text("Done")
        expect(self.page.locator("[aria-busy=true]")).to_have_count(0)
        return self.choices.locator("> .text").all_text_contents()

    def add_to_requests(self, **fields):
        """For what the page has no control for. The reply is still the server's own."""

        def amend(route):
            route.continue_(post_data=json.dumps(route.request.post_data_json | fields))

        self.page.route(CHAT, amend)

    def dictate(self, text):
        """Makes the model say this."""
        self.set({"Max tokens": 400})
        self.add_to_requests(structured_outputs={"choice": [text]})

    def drop(self, picture):
        transfer = self.page.evaluate_handle(
            """(bytes) => {
                const transfer = new DataTransfer();
                transfer.items.add(new File([new Uint8Array(bytes)], "a.png", {type: "image/png"}));
                return transfer;
            }""",
            list(picture),
        )
        self.page.dispatch_event("#scroller", "drop", {"dataTransfer": transfer})

    def restore(self, fixture):
        """Reloads the page with the session storage that a fixture holds."""
        stored = Path(__file__).with_name(fixture).read_text()
        self.page.add_init_script(f"""
            for (const [name, value] of Object.entries({stored}))
                sessionStorage.setItem(name, JSON.stringify(value))""")
        self.page.reload()


def hold(page, pattern=CHAT, **options):
    """Leaves requests unanswered, and returns the list that they gather in."""
    held = []
    page.route(pattern, lambda route: held.append(route), **options)
    return held
