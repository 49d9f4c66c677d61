import numpy as np
import pytest
import torch
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from tests.models.pictures import TILE, noise, save_idefics
from tests.rpc.live import GrpcServer, fails

WHOLE = {"do_image_splitting": False, "do_resize": False}


class Idefics:
    def __init__(self, folder):
        self.model, self.processor = save_idefics(folder)
        self.server = GrpcServer(str(folder), dtype="float32")

    def process(self, *images, **sizing):
        """As a router does it: the ids, the pixels, and one placeholder around each image."""
        text = "Look: " + " or ".join(["<image>"] * len(images)) + "?"
        inputs = self.processor(text=[text], images=[images], return_tensors="pt", **sizing)
        ids, pixels = inputs["input_ids"][0].tolist(), inputs["pixel_values"][0]
        fence = self.processor.tokenizer.convert_tokens_to_ids(self.processor.fake_image_token)
        fences = np.flatnonzero(np.array(ids) == fence).tolist()
        ends = [(fences[0], fences[-1])] if len(images) == 1 else np.reshape(fences, (-1, 2))
        placeholders = [{"offset": int(a), "length": int(b - a + 1)} for a, b in ends]
        return ids, pixels, placeholders

    def complete(self, ids, pixels, placeholders, **fields):
        media = {"pixel_values": tensor(pixels), "mm_placeholders": placeholders} | fields
        no_image = {self.processor.image_token_id: -100}  # transformers would want pixels for it
        return self.server.complete(
            ids, logprobs=0, logit_bias=no_image, extra={"mm_inputs": media}
        )

    def assert_right(self, reply, ids, pixels):
        with torch.no_grad():
            everything = torch.tensor([ids + list(reply.output_ids)])
            logits = self.model(everything, pixel_values=pixels.float()[None]).logits[0]
        logprobs = logits[len(ids) - 1 : -1].log_softmax(-1)
        logprobs[:, self.processor.image_token_id] = -100
        best = logprobs.max(-1)
        assert reply.output_ids == best.indices.tolist()
        np.testing.assert_allclose(reply.output_logprobs.token_logprobs, best.values, atol=1e-3)


@pytest.fixture(scope="module")
def idefics(tmp_path_factory):
    idefics = Idefics(tmp_path_factory.mktemp("idefics"))
    with idefics.server:
        yield idefics


def tensor(values):
    data = values.contiguous().view(torch.uint8).numpy().tobytes()
    return {
        "shape": values.shape,
        "dtype": str(values.dtype).removeprefix("torch."),
        "inline": data,
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_two_images_match_transformers(idefics, dtype):
    ids, pixels, placeholders = idefics.process(noise(0), noise(1), **WHOLE)
    pixels = pixels.to(dtype)
    idefics.assert_right(idefics.complete(ids, pixels, placeholders), ids, pixels)


def test_a_grid_with_markers_and_padding_matches_transformers(idefics):
    ids, pixels, placeholders = idefics.process(noise(2), size={"longest_edge": 2 * TILE})
    assert len(pixels) == 5
    padded = torch.cat([pixels, torch.zeros_like(pixels[:2])])[None]
    mask = {"pixel_attention_mask": tensor(padded.any(2).long().amax((2, 3), keepdim=True))}
    reply = idefics.complete(ids, padded, placeholders, model_specific_tensors=mask)
    idefics.assert_right(reply, ids, pixels)


def test_the_cache_goes_by_the_pixels_and_not_by_the_senders_hash(idefics):
    replies = []
    for seed in 3, 4, 3:
        ids, pixels, placeholders = idefics.process(noise(seed), **WHOLE)
        replies.append(idefics.complete(ids, pixels, placeholders, mm_hashes=["same"]))
        idefics.assert_right(replies[-1], ids, pixels)
    before_image = ids.index(idefics.processor.image_token_id)
    assert replies[1].cached_tokens <= before_image < replies[2].cached_tokens


def test_a_vision_model_says_so(idefics):
    assert idefics.server.worker.GetModelInfo(pb.GetModelInfoRequest()).supports_vision


def test_bad_tensors_are_refused(idefics):
    ids, pixels, (place,) = idefics.process(noise(5), **WHOLE)
    masked = {"pixel_attention_mask": tensor(torch.eye(TILE, dtype=torch.int64)[None])}
    for cause, fields in [
        ("do not fit", {"pixel_values": tensor(pixels) | {"inline": b"abcd"}}),
        ("dtypes", {"pixel_values": tensor(pixels.long())}),
        ("dtypes", {"pixel_values": None}),
        ("shape", {"pixel_values": tensor(pixels[..., 1:])}),
        ("finite", {"pixel_values": tensor(pixels / 0)}),
        ("room for 1 tiles", {"pixel_values": tensor(pixels.repeat(2, 1, 1, 1))}),
        ("room for 0 tiles", {"mm_placeholders": []}),
        ("placeholder", {"mm_placeholders": [place | {"length": 8}]}),
        ("placeholder", {"mm_placeholders": [place | {"length": 2**32 - 1}]}),
        ("--max-images", {"mm_placeholders": [place] * 17}),
        ("in order", {"mm_placeholders": [place] * 2, "pixel_values": tensor(pixels[[0, 0]])}),
        ("all ones", {"model_specific_tensors": masked}),
        ("video", {"modality": "VIDEO"}),
    ]:
        with fails("INVALID_ARGUMENT", cause):
            idefics.complete(ids, pixels, [place], **fields)
    with fails("INVALID_ARGUMENT", "tokenized"):
        idefics.complete("text", pixels, [place])
    with fails("UNIMPLEMENTED", "inline"):
        idefics.complete(ids, pixels, [place], pixel_values={"shm": {"name": "none"}})
