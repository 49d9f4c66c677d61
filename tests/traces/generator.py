"""Draws a server's flags, and timed traces of what its clients do, from a `random.Random`."""

import base64
from dataclasses import dataclass

from tests.models.pictures import file_of, noise
from tests.tiny import VOCAB

KEYS = {"web": 3, "app": 1, "nightly": 1}  # with their weights
ADAPTERS = ("a", "b", "c")  # folders; the plain server has each under its own name
SWAPPED = "swapped"  # the name whose adapter is replaced and unloaded. It begins as "c"
CONTEXT = 256
SPECULATION = (None, "ngram", "draft")
TIERS = ((), ("host",), ("disk",), ("host", "disk"))
ROOMY_CACHE = 768  # tokens; a smaller cache refuses a session's window
_GRAMMARS = (
    {"regex": "[a-d]{5,30}-[0-9]{3,9}"},
    {"choice": ["a rather long yes", "a rather long no", "maybe"]},
    {"json_object": True},
    {"json": {"type": "array", "items": {"type": "boolean"}, "minItems": 3}},
)


@dataclass(frozen=True)
class Setup:
    """The flags of the server under test. None of them may change an answer."""

    speculation: str | None
    tiers: tuple[str, ...]
    block_size: int
    kv_cache_tokens: int
    max_num_batched_tokens: int
    max_num_seqs: int
    max_loras: int
    engine_process: bool = False


@dataclass(frozen=True)
class Call:
    path: str
    body: dict
    hang_up: int | None = None  # after so many chunks of a stream, or else hundredths of a second


@dataclass(frozen=True)
class Session:
    settings: dict
    turns: list[tuple[list[int], Call]]  # tokens to append, and then a generation


@dataclass(frozen=True)
class Batch:
    bodies: list[dict]


@dataclass(frozen=True)
class Swap:
    adapter: str | None  # None unloads it


@dataclass(frozen=True)
class Reset:
    pass


@dataclass(frozen=True)
class Kill:
    pass


@dataclass(frozen=True)
class Event:
    at: float  # seconds into the trace
    key: str
    action: Call | Session | Batch | Swap | Reset | Kill


def draw_setup(rng, seed):
    """Any three seeds in a row cover speculation, four the tiers, and five the cache's sizes."""
    block_size = rng.choice([16, 16, 32])
    tight = 192 + 8 * block_size
    return Setup(
        speculation=SPECULATION[seed % len(SPECULATION)],
        tiers=TIERS[seed % len(TIERS)],
        block_size=block_size,
        kv_cache_tokens=ROOMY_CACHE if seed % 5 == 2 else tight,
        max_num_batched_tokens=rng.choice([13, 23, 64, 512]),
        max_num_seqs=rng.choice([6, 12]),
        max_loras=rng.choice([1, 2, 3]),
    )


def _image_part(seed):
    """Images come in threes of one size, which have the same token ids."""
    picture = noise(seed, *[(56, 40), (30, 70)][seed // 3])
    url = f"data:image/png;base64,{base64.b64encode(file_of(picture)).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


class TraceGenerator:
    """Makes traces whose prompts share a few stems, so that later ones hit earlier ones' blocks."""

    def __init__(self, rng, *, with_images=False):
        self._rng = rng
        self._images = [*map(_image_part, range(6))] if with_images else []
        self._stems = [self._tokens(100) for _ in range(3)]

    def trace(self, *, kill):
        """Bursts of calls, with everything else scattered among them."""
        rng = self._rng
        bursts = (0, rng.uniform(0.05, 0.2), 0.3)
        timed = [
            (burst + rng.uniform(0, 0.02), self._call())
            for burst in bursts
            for _ in range(rng.randint(3, 6))
        ]
        scattered = [self._session(), self._session(), self._batch(), Reset()]
        scattered += [Swap(rng.choice([*ADAPTERS, None])) for _ in range(2)]
        timed += [(rng.uniform(0, 0.3), action) for action in scattered]
        if kill:
            timed.append((bursts[1] + rng.uniform(0.01, 0.04), Kill()))
        keys = rng.choices(list(KEYS), weights=[6, 2, 1], k=len(timed))
        events = [
            Event(round(at, 3), key, action) for (at, action), key in zip(timed, keys, strict=True)
        ]
        return sorted(events, key=lambda event: event.at)

    def _tokens(self, count):
        return self._rng.choices(range(3, VOCAB), k=count)

    def _prompt(self):
        """Its stem often ends at a block's edge, or one token to either side of it."""
        rng = self._rng
        shared = rng.choice([0, rng.randint(1, 100), *rng.choices([63, 64, 65, 96, 97, 100], k=3)])
        own = rng.choice([0, 1, rng.randint(2, 24)])
        return rng.choice(self._stems)[:shared] + self._tokens(own) or self._tokens(1)

    def _model(self, *more):
        name = self._rng.choice([None] * 6 + ["a", "b", *more])
        return {"model": name} if name else {}

    def _sampling(self):
        rng = self._rng
        body = {
            "seed": rng.randrange(1 << 31),
            "temperature": rng.choice([0, 0.7, 1.0]),
            "max_tokens": rng.choice([1, rng.randint(2, 20), *rng.choices(range(20, 50), k=2)]),
            "logprobs": rng.choice([0, 0, 2]),
            "return_token_ids": True,
            "priority": rng.choice([0, 0, 0, 1]),
        }
        looping = {
            "logit_bias": dict.fromkeys(map(str, self._tokens(2)), 12)
        }  # so drafts are right
        return body | rng.choice(
            [
                {"ignore_eos": True},
                looping,
                looping,
                {"top_k": 20, "top_p": 0.9, "stop": ["a", "Z"]},
                {"repetition_penalty": 1.3, "frequency_penalty": 0.4},
                {"structured_outputs": rng.choice(_GRAMMARS)},
            ]
        )

    def _completion(self):
        rng = self._rng
        beams = {"use_beam_search": True, "n": 2, "best_of": 3, "temperature": 0}
        beams |= {"max_tokens": rng.randint(2, 20), "logprobs": 0, "return_token_ids": True}
        body = rng.choice(
            [
                self._sampling(),
                self._sampling(),
                self._sampling() | {"n": rng.randint(2, 4), "temperature": 1.0},
                self._sampling() | {"n": rng.randint(2, 4), "temperature": 1.0},
                self._sampling() | {"prompt_logprobs": 1},
                beams,
            ]
        )
        return body | {"prompt": self._prompt()}

    def _call(self):
        rng, model = self._rng, self._model(SWAPPED, SWAPPED)
        if rng.random() < 0.07:
            return Call(
                "/v1/embeddings", model | {"input": self._prompt(), "embed_token_ids": True}
            )
        if self._images and rng.random() < 0.7:
            path, body = "/v1/chat/completions", model | self._chat_about_images()
        else:
            path, body = "/v1/completions", model | self._completion()
        body["stream"] = "use_beam_search" not in body and rng.random() < 0.6
        return Call(path, body, rng.randint(1, 6) if rng.random() < 0.2 else None)

    def _chat_about_images(self):
        rng, parts = self._rng, []
        for image in rng.choices(self._images, k=rng.choice([1, 1, 2])):
            parts += [{"type": "text", "text": rng.choice(["See ", "And what of "])}, image]
        body = self._sampling() | {"logprobs": True, "n": rng.choice([1, 1, 3])}
        return body | {"messages": [{"role": "user", "content": parts}], "temperature": 1.0}

    def _session(self):
        rng, turns = self._rng, []
        window = {"sink_tokens": rng.choice([0, 4]), "window_tokens": rng.randint(20, 40)}
        for index in range(rng.randint(2, 3)):
            body = self._sampling() | {"max_tokens": rng.randint(1, 24), "stream": True}
            appended = self._tokens(rng.randint(1, 20)) if index else self._prompt()
            hang_up = rng.randint(1, 3) if rng.random() < 0.25 else None
            turns.append((appended, Call("generate", body, hang_up)))
        return Session(self._model(SWAPPED) | rng.choice([{}, window]), turns)

    def _batch(self):
        return Batch([self._model() | self._completion() for _ in range(self._rng.randint(2, 4))])
