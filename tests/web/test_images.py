"""Attaching images in the playground, on a tiny random Idefics3."""

import base64
import io

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.app.live import LiveServer
from tests.models.pictures import file_of, noise, save_idefics
from tests.web.visitor import KEY

PICTURES = [file_of(noise(seed)) for seed in range(3)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("idefics")
    save_idefics(folder)
    with LiveServer(str(folder), served_model_name="tiny", api_key=KEY) as server:
        yield server


def choose(visitor, name, kind, content):
    with visitor.page.expect_file_chooser() as chooser:
        visitor.button("Attach an image").click()
    chooser.value.set_files({"name": name, "mimeType": kind, "buffer": content})


def images_in(message):
    urls = [part["image_url"]["url"] for part in message["content"] if "image_url" in part]
    return [base64.b64decode(url.partition(",")[2]) for url in urls]


def test_images_are_chosen_dropped_and_pasted_and_stay_with_their_message(visit):
    visitor = visit(permissions=["clipboard-read", "clipboard-write"])
    page, tray = visitor.page, visitor.page.locator("#attachments img")
    choose(visitor, "a.png", "image/png", PICTURES[0])
    visitor.drop(PICTURES[1])
    expect(tray).to_have_count(2)
    page.evaluate(
        """(bytes) => navigator.clipboard.write([
            new ClipboardItem({"image/png": new Blob([new Uint8Array(bytes)], {type: "image/png"})})
        ])""",
        list(PICTURES[2]),
    )
    visitor.message.press("ControlOrMeta+v")
    expect(tray).to_have_count(3)
    visitor.button("Remove image 1").click()
    page.reload()
    visitor.ask("What is this?")
    [message] = visitor.requests[0]["messages"]
    dropped, pasted = images_in(message)
    assert dropped == PICTURES[1]
    assert Image.open(io.BytesIO(pasted)).convert("RGB").tobytes() == noise(2).tobytes()
    assert message["content"][-1] == {"type": "text", "text": "What is this?"}
    expect(tray).to_have_count(0)
    expect(page.locator(".message img")).to_have_count(2)

    visitor.button("Edit message").click()
    visitor.button("Remove image 2").click()
    visitor.button("Save and send").click()
    expect(page.locator(".message img")).to_have_count(1)
    visitor.reply()
    visitor.ask("And then?")
    assert images_in(visitor.requests[-1]["messages"][0]) == [PICTURES[1]]


@pytest.mark.slow
def test_a_large_photo_is_sent_small_and_upright_and_another_file_is_named(visit):
    visitor = visit()
    choose(visitor, "notes.png", "image/png", b"no picture")
    expect(visitor.alert).to_contain_text("notes.png is not an image")
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was held on its side
    choose(visitor, "photo.jpg", "image/jpeg", file_of(noise(0, 2048, 512), "JPEG", exif=exif))
    visitor.ask("")
    [sent] = images_in(visitor.requests[0]["messages"][0])
    assert Image.open(io.BytesIO(sent)).size == (384, 1536)
