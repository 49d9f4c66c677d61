"""Images in chat, on a tiny random Idefics3. Remote ones come from loopback servers of our own."""

import base64
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest
from PIL import Image

from headrace.app.gateway import media
from tests.app.chatting import CLOCK, both_ways, tools
from tests.app.live import LiveServer
from tests.models.pictures import TOKENS_PER_TILE, file_of, noise, save_idefics

PICTURE = file_of(noise(0))
MAX_BYTES = 20_000


class Pictures(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        target = self.path.partition("/to/")[2] or {"/loop": "/loop"}.get(self.path)
        known = self.path in ("/picture", "/endless", "/silent")
        self.send_response(302 if target else 200 if known else 404)
        if target:
            self.send_header("Location", target)
        self.end_headers()
        if self.path == "/picture":
            self.wfile.write(PICTURE)
        with suppress(OSError):
            while self.path == "/endless":
                self.wfile.write(PICTURE)
            if self.path == "/silent":
                self.rfile.read(1)  # until the client gives up

    def log_message(self, *_):
        pass


@contextmanager
def picture_host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Pictures) as host:
        host.asked, host.name = [], f"127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, args=[0.01], daemon=True).start()
        yield host
        host.shutdown()


@pytest.fixture(scope="module")
def listed():
    with picture_host() as host:
        yield host


@pytest.fixture
def unlisted():
    with picture_host() as host:
        yield host


@pytest.fixture(scope="module")
def idefics(tmp_path_factory):
    folder = tmp_path_factory.mktemp("idefics")
    save_idefics(folder)
    return str(folder)


@pytest.fixture(scope="module")
def server(idefics, listed):
    limits = {"max_images": 2, "max_image_bytes": MAX_BYTES, "max_image_pixels": 10_000}
    with LiveServer(idefics, allowed_media_domains=[listed.name], **limits) as live:
        yield live


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def ask(server, *urls, text="What is in this picture? Answer in a word.", **fields):
    parts = [{"type": "image_url", "image_url": {"url": url, **fields}} for url in urls]
    return server.client.chat.completions.create(
        model=server.model,
        messages=[{"role": "user", "content": [*parts, {"type": "text", "text": text}]}],
        max_tokens=4,
        temperature=0,
        logprobs=True,
    )


def scores(reply):
    logprobs = [token.logprob for token in reply.choices[0].logprobs.content]
    assert logprobs
    return logprobs


def refusal(server, *urls):
    with pytest.raises(openai.BadRequestError) as caught:
        ask(server, *urls)
    return caught.value.body["message"]


def test_the_cache_knows_one_picture_from_another(server):
    first, other, again = (ask(server, data_url(file_of(noise(seed)))) for seed in (5, 6, 5))
    assert scores(again) == scores(first) != scores(other)
    hits = [reply.usage.prompt_tokens_details.cached_tokens for reply in (other, again)]
    assert hits[0] < 2 * TOKENS_PER_TILE < hits[1]


@pytest.mark.parametrize("beams", [False, True])
def test_a_picture_goes_with_choices_grammars_tools_and_streams(server, beams):
    content = [{"type": "image_url", "image_url": {"url": data_url(PICTURE)}}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 80}
    body |= {"n": 2, "use_beam_search": beams, "logprobs": True}
    for choice in both_ways(server, **body, structured_outputs={"choice": ["cat", "dog"]}):
        assert choice["content"] in ("cat", "dog")
        assert "".join(entry.token for entry in choice["logprobs"]) == choice["content"]
    for choice in both_ways(server, **body, tools=tools(CLOCK), tool_choice=tools(CLOCK)[0]):
        assert [name for name, _ in choice["calls"]] == ["clock"]


def test_one_tile_unless_detail_is_high(server):
    def tiles(**detail):
        before = len(seen)
        ask(server, data_url(PICTURE), **detail)
        return len(seen[before].images)

    seen, submit = [], server.engine.submit
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(server.engine, "submit", lambda p, *rest: seen.extend(p) or submit(p, *rest))
        counts = [tiles(), tiles(detail="auto"), tiles(detail="low"), tiles(detail="high")]
    assert counts == [1, 1, 1, server.engine.options.max_image_tiles]


def test_a_typed_image_token_stays_text(server):
    typed, plain = (ask(server, data_url(PICTURE), text=text) for text in ("<image>", "[image]"))
    assert typed.usage.prompt_tokens == plain.usage.prompt_tokens


def test_every_way_of_sending_a_picture_gives_one_answer(server, listed):
    urls = [
        data_url(PICTURE),
        "data:;base64," + base64.encodebytes(PICTURE).decode(),  # broken into lines
        "data:image/jpeg;base64," + base64.urlsafe_b64encode(PICTURE).decode().rstrip("="),
        f"http://{listed.name}/picture",
        f"http://{listed.name}/to//picture",
    ]
    assert len({tuple(scores(ask(server, url))) for url in urls}) == 1


@pytest.mark.parametrize(
    ("urls", "cause"),
    [
        (["data:image/png;base64,@@@"], "not valid base64"),
        (["data:image/png,plain"], "must begin data:image/...;base64,"),
        ([data_url(b"text")], "image 1 is damaged"),
        ([data_url(bytes(MAX_BYTES + 1))], "--max-image-bytes"),
        ([data_url(file_of(Image.new("1", (101, 100))))], "too many pixels"),
        ([data_url(PICTURE)] * 3, "--max-images"),
        (["picture.png"], "must be a data, http or https URL"),
        (["http://127.0.0.1:port/"], "not valid"),
    ],
    ids=range(8),
)
def test_bad_images(server, urls, cause):
    assert cause in refusal(server, *urls)


def test_a_file_url_is_not_read(server, tmp_path):
    (path := tmp_path / "picture.png").write_bytes(PICTURE)
    assert "must be a data, http or https URL" in refusal(server, path.as_uri())


@pytest.mark.parametrize(
    ("path", "cause"),
    [("missing", "answered 404"), ("endless", "--max-image-bytes"), ("loop", "redirects over 5")],
)
def test_a_listed_host_that_misbehaves(server, listed, path, cause):
    assert cause in refusal(server, f"http://{listed.name}/{path}")


def test_a_host_that_stalls(server, listed, monkeypatch):
    monkeypatch.setattr(media, "_FETCH_SECONDS", 0.2)
    assert "did not arrive" in refusal(server, f"http://{listed.name}/silent")


@pytest.mark.parametrize(
    "url",
    [
        "http://{unlisted}/picture",
        "http://{listed}/to/http://{unlisted}/picture",
        "http://{listed}@{unlisted}/picture",
    ],
)
def test_an_unlisted_host_is_never_contacted(server, listed, unlisted, url):
    message = refusal(server, url.format(listed=listed.name, unlisted=unlisted.name))
    assert "--allowed-media-domains" in message
    assert unlisted.asked == []


def test_no_host_is_listed_by_default_and_a_bare_name_allows_any_port(serve, idefics, unlisted):
    url = f"http://{unlisted.name}/picture"
    assert "--allowed-media-domains" in refusal(serve(idefics), url)
    assert unlisted.asked == []
    scores(ask(serve(idefics, allowed_media_domains=["127.0.0.1"]), url))
    assert unlisted.asked == ["/picture"]


def test_a_text_model_takes_no_images(tiny_server):
    assert "image" in refusal(tiny_server, data_url(PICTURE))
