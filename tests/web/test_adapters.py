"""The playground's menu of LoRA adapters."""

import pytest
from playwright.sync_api import expect

from tests.app.live import LiveServer
from tests.lora.adapters import save_adapter
from tests.web.visitor import KEY

pytestmark = pytest.mark.slow

NAME = "<b>sql</b>"


@pytest.fixture(scope="module")
def server(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    flags = {"lora_modules": {NAME: save_adapter(tiny_llama, folder / "a")}, "lora_dir": folder}
    with LiveServer(tiny_llama, served_model_name="tiny", api_key=KEY, **flags) as server:
        yield server


def test_an_adapter_is_chosen_and_kept_until_it_is_unloaded(visit, server):
    visitor = visit()
    menu = visitor.page.locator("#adapter")
    base = visitor.ask("Hello")
    visitor.button("New chat").click()
    menu.select_option(label=NAME)
    visitor.page.reload()
    expect(menu).to_have_value(NAME)
    assert visitor.ask("Hello") != base
    assert [request.get("model") for request in visitor.requests] == [None, NAME]

    server.http.post("/v1/unload_lora_adapter", json={"lora_name": NAME}).raise_for_status()
    visitor.send("Again")
    expect(visitor.alert).to_contain_text("is not served here")
    expect(menu).to_be_hidden()
