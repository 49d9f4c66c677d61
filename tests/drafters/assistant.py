"""Tiny Gemma 4 models with transformers' own assistant."""

from functools import partial

import torch
import transformers

from tests.architectures import CASES, save_case, touch_up
from tests.drafters.checks import Drafted, greedy_texts, teach
from tests.models.checks import EAGER
from tests.tiny import SIZES, VOCAB, sharpen

KINDS = ["sliding_attention", "sliding_attention", "full_attention"]


def save(case, folder, clusters=False):
    model = save_case(folder / "model", case).requires_grad_(False)
    assistant = untaught(case, clusters)
    texts = [(ids, length, run_target(model, ids)) for ids, length in greedy_texts(model)]
    teach(assistant.parameters(), partial(_lessons, model, assistant, texts))
    assistant.save_pretrained(folder / "drafter")
    return Drafted(folder, model, partial(draft_logits, model, assistant))


def untaught(case, clusters=False, **changes):
    text_type, settings = CASES[case]
    text = SIZES | settings | {"model_type": text_type, "hidden_size": 40, "layer_types": KINDS}
    text |= {"num_hidden_layers": 3, "num_kv_shared_layers": 3, "use_double_wide_mlp": False}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    config = transformers.AutoConfig.for_model(
        text_type.replace("text", "assistant"),
        text_config=text | changes,
        backbone_hidden_size=SIZES["hidden_size"],
        use_ordered_embeddings=clusters,
        num_centroids=37,
        centroid_intermediate_top_k=33,  # they are not taught, so few may be left out
    )
    assistant = sharpen(transformers.AutoModelForCausalLM.from_config(config, **EAGER), seed=1)
    touch_up(assistant)
    if clusters:
        generator = torch.Generator().manual_seed(2)
        assistant.masked_embedding.token_ordering = torch.randperm(VOCAB, generator=generator)
    return assistant


def run_target(model, ids):
    return model.model(ids, use_cache=False, return_shared_kv_states=True)


def _lessons(model, assistant, texts):
    """All of a reply's positions in one pass, which the assistant's own masks do not allow."""
    for ids, length, target in texts:
        positions = torch.arange(length, ids.shape[1] - 1)
        distances = positions[:, None] - torch.arange(ids.shape[1])
        seen = {"full_attention": distances > 0}
        seen["sliding_attention"] = (distances > 0) & (distances < model.config.sliding_window)
        inputs = model.model.embed_tokens(ids[:, positions]), target[0][:, positions - 1]
        hidden = assistant.model(
            inputs_embeds=assistant.pre_projection(torch.cat(inputs, -1)),
            attention_mask={kind: mask.float().log()[None, None] for kind, mask in seen.items()},
            position_ids=positions[None],
            shared_kv_states=target.shared_kv_states,
            use_cache=False,
        ).last_hidden_state
        yield assistant.lm_head(hidden[0]), ids[0, positions + 1]


def draft_logits(model, assistant, known, depth):
    """As transformers' candidate generator, with only the keys that a window still holds."""
    ids, logits = torch.tensor([known]), []
    target = run_target(model, ids[:, :-1])
    held = {"full_attention": len(known), "sliding_attention": model.config.sliding_window - 1}
    shared = {
        kind: tuple(each[:, :, -count:] for each in target.shared_kv_states[kind])
        for kind, count in held.items()
    }
    token, state = ids[:, -1:], target.last_hidden_state[:, -1:]
    for _ in range(depth):
        output = assistant(
            inputs_embeds=torch.cat([model.model.embed_tokens(token), state], -1),
            position_ids=torch.tensor([[len(known) - 1]]),
            shared_kv_states=shared,
        )
        logits.append(output.logits)
        token, state = output.logits.argmax(-1), output.last_hidden_state
    return torch.cat(logits, 1)[0]
