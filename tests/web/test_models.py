"""The playground's menu of models."""

import pytest
from playwright.sync_api import expect

from tests.models.test_embeddings import save_encoder
from tests.several.server import serve
from tests.tiny import save_llama
from tests.web.visitor import KEY

pytestmark = pytest.mark.slow

NAME = "<b>other</b>"


@pytest.fixture(scope="module")
def server(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_encoder(folder / "embed")
    save_llama(folder / "other", seed=1)
    models = {
        "embed": str(folder / "embed"),
        "tiny": {"model": tiny_llama, "model-aliases": ["gpt-4o"]},
        NAME: {"model": str(folder / "other"), "load": "on-demand"},
    }
    with serve(folder, models, KEY, **{"api-key": KEY}) as server:
        yield server


def test_a_model_that_chats_is_chosen_and_kept(visit):
    visitor = visit()
    menu, title = visitor.page.locator("#base"), visitor.page.locator("#model")
    expect(menu.locator("option")).to_have_text(["tiny", NAME])
    first = visitor.ask("Hello")
    visitor.button("New chat").click()
    menu.select_option(label=NAME)
    expect(title).to_have_text(NAME)
    visitor.page.reload()
    expect(menu).to_have_value(NAME)
    assert visitor.ask("Hello") != first
    assert [request["model"] for request in visitor.requests] == ["tiny", NAME]
