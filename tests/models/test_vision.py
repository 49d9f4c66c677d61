"""Images, from files to logprobs, against transformers' whole Idefics3."""

import numpy as np
import pytest
import torch
from PIL import Image

from headrace.engine.errors import InvalidRequestError, StartupError
from headrace.engine.frontend.images import Picture, build_prompt
from headrace.engine.models.media.idefics3 import Idefics3Encoder
from tests.models.checks import GREEDY, assert_agrees, edit_config, load, start
from tests.models.pictures import TILE, TOKENS_PER_TILE, file_of, noise, save_idefics, watch_slices

TEXT = "Look: <image> and say what it is, in a few words."
WHOLE = {"do_image_splitting": False, "do_resize": False}


@pytest.fixture(scope="module")
def idefics(tmp_path_factory):
    folder = tmp_path_factory.mktemp("idefics")
    return folder, *save_idefics(folder)


@pytest.fixture(scope="module")
def engine(idefics):
    with start(idefics[0]) as engine:
        yield engine


def prompt_of(engine, *files, text=TEXT, max_tiles=1):
    pictures = [Picture(file, max_tiles) for file in files]
    return build_prompt(engine.info, engine.tokenizer.encode(text), pictures, 1024, 100_000)


def stock(idefics, text, images, **sizing):
    """The stock processor's token ids, and an oracle that has seen its pixels."""
    _, model, processor = idefics
    inputs = processor(text=[text], images=[images], return_tensors="pt", **sizing)

    def oracle(ids, _):
        logits = model(torch.tensor([ids]), pixel_values=inputs["pixel_values"]).logits
        return logits[0].log_softmax(-1)

    return inputs["input_ids"][0].tolist(), oracle


def test_matches_transformers(idefics, backend):
    cases = [
        (TEXT, [noise(0)], 1, WHOLE),
        (TEXT, [noise(1)], 1, WHOLE),  # the same ids, so only the hash keeps the two apart
        ("<image> or <image>?", [noise(2), noise(0)], 1, WHOLE),
        (TEXT, [noise(3)], 17, {}),
        ("No picture.", [], 1, {}),
    ]
    with start(idefics[0], backend) as engine:
        prompts = [
            prompt_of(engine, *map(file_of, images), text=text, max_tiles=tiles)
            for text, images, tiles, _ in cases
        ]
        cold, warm = (engine.generate(prompts, GREEDY) for _ in range(2))
    assert warm[0].prompt.cached_tokens > TOKENS_PER_TILE
    for (text, images, _, sizing), *results in zip(cases[:-1], cold, warm, strict=False):
        ids, oracle = stock(idefics, text, images, **sizing)
        for result in results:
            assert result.prompt.token_ids == ids
            assert_agrees(result, oracle)
    assert_agrees(
        cold[-1], lambda ids, _: idefics[1](torch.tensor([ids])).logits[0].log_softmax(-1)
    )


def test_the_tower_runs_in_slices_and_not_at_all_on_a_cache_hit(idefics, monkeypatch):
    with start(idefics[0], max_stall=1e-9) as engine:
        steps = watch_slices(monkeypatch, Idefics3Encoder, engine)
        for _ in range(2):
            engine.generate([prompt_of(engine, file_of(noise(9)))], GREEDY)
            assert len(set(steps)) == len(steps) == 3


@pytest.mark.parametrize(
    ("size", "max_tiles", "tiles"),
    [
        ((90, 90), 1, 1),
        ((90, 90), 4, 1),
        ((90, 90), 5, 5),
        ((90, 90), 16, 10),
        ((90, 90), 99, 17),
        ((200, 40), 5, 5),
        ((1, 1), 5, 5),
        ((3, 3), 1, 1),
        ((9000, 1), 5, 5),
        ((3, 9000), 4, 4),
    ],
)
def test_the_grid_keeps_within_the_tile_limit(engine, size, max_tiles, tiles):
    prompt = prompt_of(engine, file_of(noise(0, *size)), max_tiles=max_tiles)
    assert [tile.pixels.shape for tile in prompt.images] == [(3, TILE, TILE)] * tiles


def test_files_are_read_as_a_viewer_shows_them(engine):
    def pixels(image, *kind, **options):
        return prompt_of(engine, file_of(image, *kind, **options)).images[0].pixels

    picture, exif = noise(0), Image.Exif()
    exif[0x0112] = 3  # upside down
    np.testing.assert_array_equal(pixels(picture.rotate(180), exif=exif), pixels(picture))
    np.testing.assert_array_equal(pixels(picture, "WEBP", lossless=True), pixels(picture))
    np.testing.assert_array_equal(pixels(picture, "BMP"), pixels(picture))
    scan = pixels(picture.rotate(180), "TIFF", compression="tiff_lzw", exif=exif)
    np.testing.assert_array_equal(scan, pixels(picture))
    half = Image.new("RGB", picture.size)
    half.paste("white", (0, 0, half.width, half.height // 2))
    assert abs(pixels(half.rotate(180), "AVIF", exif=exif) - pixels(half)).mean() < 0.05
    grey = pixels(Image.new("L", (8, 8), 100))
    np.testing.assert_array_equal(pixels(Image.new("I;16B", (8, 8), 0x6464), "TIFF"), grey)
    np.testing.assert_array_equal(pixels(Image.new("I;16", (8, 8), 100 << 8)), grey)
    np.testing.assert_array_equal(pixels(Image.new("L", (8, 8), 100), "GIF"), grey)
    np.testing.assert_allclose(
        pixels(Image.new("RGB", (8, 8), (100,) * 3), "JPEG"), grey, atol=0.01
    )
    assert (pixels(Image.new("RGBA", (8, 8), (0, 0, 0, 0))) == 1).all()


def tiff_with_huge_tiles():
    """Pillow writes no tiles, so two private tags are renumbered."""
    file = file_of(Image.new("RGB", (8, 8)), "TIFF", tiffinfo={60001: 4096, 60002: 4096})
    for private, tag in ((60001, 322), (60002, 323)):
        file = file.replace(private.to_bytes(2, "little"), tag.to_bytes(2, "little"))
    return file


@pytest.mark.parametrize(
    ("files", "text", "cause"),
    [
        ([b"not an image"], TEXT, "image 1 is damaged"),
        ([file_of(noise(0)), file_of(noise(0))[:-999]], TEXT * 2, "image 2 is damaged"),
        ([file_of(noise(0), "PPM")], TEXT, "is not a PNG, JPEG, WebP, AVIF"),
        ([file_of(Image.new("F", (8, 8)), "TIFF")], TEXT, "up to 16 bits a channel"),
        ([tiff_with_huge_tiles()], TEXT, "too many pixels"),
        ([file_of(Image.new("1", (400, 400)))], TEXT, "too many pixels; the limit is 100,000"),
        ([file_of(noise(0))], TEXT * 2, "2 image tokens for 1 images"),
        ([file_of(noise(0))] * 40, "<image>" * 40, "maximum context length is 1024"),
    ],
    ids=range(8),
)
def test_bad_images_are_refused(engine, files, text, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        prompt_of(engine, *files, text=text)


def test_a_processor_that_disagrees_with_the_model_is_refused(tmp_path):
    save_idefics(tmp_path)
    edit_config(tmp_path, image_token_id=5)
    with pytest.raises(StartupError, match=r"processor and config\.json disagree"):
        load(tmp_path)
