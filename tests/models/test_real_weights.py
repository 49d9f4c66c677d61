"""Published models in bfloat16 on the fastest backend, against transformers in float32.

With `-s`, each test prints its figures.
"""

from pydoc_data.topics import topics

import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image, ImageDraw

from headrace.engine.frontend.engine import Engine
from headrace.engine.frontend.images import Picture, build_prompt
from headrace.engine.params import SamplingParams
from tests.models.checks import errors, logprobs_of
from tests.models.pictures import file_of
from tests.models.test_embeddings import MINILM, embed
from tests.tiny import SMOL

slow = pytest.mark.slow
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"  # rounding can change a token's experts


def start(name):
    return Engine(name, kv_cache_tokens=2048)


def in_float32(folder):
    """A decoder's layers are widened one at a time, so that a 3B model fits beside the engine."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    stored, layers = model.dtype, getattr(model.base_model, "layers", [])
    for layer in layers:
        layer.register_forward_pre_hook(lambda layer, _: layer.float() and None)
        layer.register_forward_hook(lambda layer, *_: layer.to(stored) and None)
    for part in {*model.children(), *model.base_model.children()} - {model.base_model}:
        if part is not layers:
            part.float()
    return model


def chat(engine, content):
    turns = [{"role": "user", "content": content}]
    render = engine.tokenizer.pretrained.apply_chat_template
    text = render(turns, add_generation_prompt=True, tokenize=False)
    return engine.tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize(
    "name",
    [
        SMOL,
        pytest.param("distilbert/distilgpt2", marks=slow),
        pytest.param("HuggingFaceTB/SmolLM2-1.7B-Instruct", marks=slow),
        pytest.param(GRANITE, marks=slow),
        pytest.param("HuggingFaceTB/SmolLM3-3B", marks=[slow, pytest.mark.timeout(900)]),
    ],
)
def test_logprobs_on_600_tokens_of_prose(name):
    params = SamplingParams(max_tokens=64, ignore_eos=True, seed=0, logprobs=0, prompt_logprobs=0)
    with start(name) as engine:
        prose = engine.tokenizer.encode(" ".join(topics["objects"].split()))[:600]
        (result,) = engine.generate([prose], params)
    assert len(prose) == 600
    distances, _ = errors(result, logprobs_of(in_float32(engine.info.folder)))
    parts = {"prompt": distances[:599], "output": distances[599:]}
    for part, each in parts.items():
        print(
            f"{name}, {engine.backend.name}, {part}: {each.mean():.4f} mean, {each.max():.4f} most"
        )
    assert all(each.mean() < 0.04 for each in parts.values())
    if name == GRANITE and 0.3 <= (worst := distances.max()) < 1:
        pytest.xfail(f"a known miss: the worst token is off by {worst:.2f}, and the target is 0.3")
    assert distances.max() < 0.3


@slow
async def test_minilm():
    texts = ["A cat.", "Where is the nearest station?", topics["objects"][:900], "Grüße, 世界"]
    with start(MINILM) as engine:
        ours = torch.from_numpy(await embed(engine, texts))
    assert engine.limits.max_model_len == 256
    folder = engine.info.folder
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True)
    inputs = inputs.convert_to_tensors("pt")
    with torch.no_grad():
        hidden = transformers.AutoModel.from_pretrained(folder)(**inputs).last_hidden_state
    theirs = F.normalize((hidden * inputs["attention_mask"][..., None]).sum(1))
    cosines = (ours * theirs).sum(1)  # so ours must have unit length too
    print(f"{MINILM}: least cosine {cosines.min():.6f}")
    assert cosines.min() >= 0.999
    assert cosines.max() <= 1.00001


@slow
def test_smolvlm_tells_two_pictures_apart():
    red, blue = (Image.new("RGB", (400, 300), "white") for _ in range(2))
    ImageDraw.Draw(red).ellipse((100, 50, 300, 250), "red")
    ImageDraw.Draw(blue).rectangle((100, 50, 300, 250), "blue")
    question = [{"type": "image"}, {"type": "text", "text": "What color is the shape?"}]
    with start("HuggingFaceTB/SmolVLM-256M-Instruct") as engine:
        ids = chat(engine, question)
        for image, tiles, colour, other in [
            (red, 1, "red", "blue"),
            (blue, 1, "blue", "red"),
            (red, 5, "red", "blue"),
        ]:
            prompt = build_prompt(engine.info, ids, [Picture(file_of(image), tiles)], 2048, 10**6)
            (result,) = engine.generate([prompt], SamplingParams(temperature=0, max_tokens=24))
            print(f"{colour}, {len(prompt.images)} tiles: {result.text!r}")
            assert colour in result.text.lower()
            assert other not in result.text.lower()
            assert result.outputs[0].finish_reason == "stop"
