"""A tiny random Idefics3, and pictures for it."""

import io

import numpy as np
import transformers
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tests.tiny import SIZES, save_tokenizer, sharpen

TILE, TOKENS_PER_TILE = 32, 16
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_idefics(folder):
    """Returns transformers' own float32 model and its processor."""
    save_tokenizer(folder, TEMPLATE)
    processor = transformers.Idefics3Processor(
        Idefics3ImageProcessorPil(
            size={"longest_edge": 4 * TILE}, max_image_size={"longest_edge": TILE}
        ),
        transformers.PreTrainedTokenizerFast.from_pretrained(folder),
        image_seq_len=TOKENS_PER_TILE,
        chat_template=TEMPLATE,
    )
    processor.save_pretrained(folder)
    tower = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        text_config=SIZES | {"model_type": "llama", "vocab_size": len(processor.tokenizer)},
        vision_config=tower | {"num_hidden_layers": 3, "image_size": TILE, "patch_size": 4},
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    model = sharpen(transformers.Idefics3ForConditionalGeneration(config))
    model.save_pretrained(folder)
    return model, processor


def watch_slices(monkeypatch, encoder_class, engine):
    """Returns a list that gets the number of the step in which each slice of an image runs."""
    steps, encode = [], encoder_class.encode

    def watched(self, pixels):
        slices = encode(self, pixels)
        while True:
            steps.append(engine.stats().steps)
            try:
                yield next(slices)
            except StopIteration as done:
                return done.value

    monkeypatch.setattr(encoder_class, "encode", watched)
    return steps


def noise(seed, width=50, height=40):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def file_of(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()
