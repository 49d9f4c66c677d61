"""Checks a request against the model and the engine's limits: what fails here can never run."""

from collections.abc import Collection

from headrace.engine.errors import ContextLengthError, InvalidRequestError
from headrace.engine.info import GridLayout, Limits, ModelInfo, TileLayout
from headrace.engine.inputs import Prompt, PromptImage
from headrace.engine.params import SamplingParams


class Validator:
    def __init__(self, info: ModelInfo, limits: Limits, max_logprobs: int) -> None:
        self._info = info
        self._limits = limits
        self._max_logprobs = max_logprobs

    def check_params(self, params: SamplingParams) -> None:
        if not self._info.generates:
            raise InvalidRequestError(
                f"{self._info.architecture} is an encoder: it can embed text, but not generate",
                "model",
            )
        for name in ("logprobs", "prompt_logprobs"):
            if (getattr(params, name) or 0) > self._max_logprobs:
                raise InvalidRequestError(f"{name} must be at most {self._max_logprobs}", name)
        self.check_token_ids(params.logit_bias.keys(), "logit_bias")
        self.check_token_ids(params.stop_token_ids, "stop_token_ids")
        self.check_token_ids(params.allowed_token_ids or (), "allowed_token_ids")
        endings = {*params.stop_token_ids, *self._info.eos_token_ids}
        if params.min_tokens and len(endings) >= self._info.vocab_size:
            message = "every token is in stop_token_ids, so none can be written before min_tokens"
            raise InvalidRequestError(message, "stop_token_ids")
        if params.use_beam_search and params.width > self._limits.max_num_seqs:
            raise InvalidRequestError(
                f"a beam search can be at most {self._limits.max_num_seqs} wide (max_num_seqs)",
                "best_of" if params.best_of else "n",
            )

    def check_token_ids(self, token_ids: Collection[int], param: str) -> None:
        size = self._info.vocab_size
        for token_id in (min(token_ids), max(token_ids)) if len(token_ids) else ():
            if not 0 <= token_id < size:
                raise InvalidRequestError(
                    f"token id {token_id} in {param} is outside the vocabulary, 0 to {size - 1}",
                    param,
                )

    def fit_prompt(
        self, prompt: Prompt, truncate: int | None, output: int, param: str = "prompt"
    ) -> Prompt:
        """Checks a prompt, and truncates it if asked to, leaving room for `output` tokens."""
        if len(prompt.token_ids) == 0:
            raise InvalidRequestError(f"the {param} is empty", param)
        if truncate == -1:
            truncate = max(1, self._limits.max_model_len - output)
        if truncate is not None and len(prompt.token_ids) > truncate:
            if prompt.images:
                message = "a prompt with images cannot be truncated"
                raise InvalidRequestError(message, "truncate_prompt_tokens")
            prompt = Prompt(prompt.token_ids[-truncate:])
        self.check_length(len(prompt.token_ids), output, param)
        self.check_token_ids(prompt.token_ids, param)
        self._check_images(prompt)
        return prompt

    def check_length(self, prompt: int, output: int, param: str = "prompt") -> None:
        context = self._limits.max_model_len
        if prompt + output > context:
            needs = f"{prompt} tokens" + (f", and {output} more for the output" if output else "")
            blamed = "max_tokens" if prompt < context else param
            raise ContextLengthError(context, f"but the {param} needs {needs}", blamed)

    def max_tokens(self, params: SamplingParams, prompt: int) -> int:
        """Returns the number of tokens to generate: as asked for, or else all that fit."""
        room = self._limits.max_model_len - prompt
        if params.use_beam_search:  # all beams must be in the cache together
            size = self._limits.block_size
            shared = prompt // size if self._info.prefix_cacheable else 0
            own = (self._limits.cache_tokens // size - shared) // params.width
            room = min(room, (shared + own) * size - prompt)
            if room < (1 if params.max_tokens is None else params.max_tokens):
                message = f"the cache is too small for {params.width} beams of this length"
                raise InvalidRequestError(message, "max_tokens")
        if params.min_tokens > room:
            raise InvalidRequestError(f"only {room} tokens fit after this prompt", "min_tokens")
        wanted = room if params.max_tokens is None else params.max_tokens
        return min(wanted, int(self._info.sampling_defaults.get("max_new_tokens", wanted)))

    def _check_images(self, prompt: Prompt) -> None:
        vision, end = self._info.vision, 0
        for image in prompt.images:
            if vision is None:
                raise InvalidRequestError("this model takes no images", "prompt")
            _check_size(image, vision.layout)
            # The last token may be left out of a step, and a two-way image's never can.
            if image.start < end or image.end + vision.two_way > len(prompt.token_ids):
                raise InvalidRequestError("images must lie in the prompt, in order", "prompt")
            end = image.end


def _check_size(image: PromptImage, layout: TileLayout | GridLayout) -> None:
    if isinstance(layout, TileLayout):
        fits = image.pixels.shape == layout.shape and image.length == layout.tokens
        rule = f"an image tile must have the shape {layout.shape}, and {layout.tokens} tokens"
    else:
        rows, rest = divmod(image.length, max(1, image.columns))
        fits = image.pixels.shape == (rows * layout.cell, image.columns * layout.cell, 3)
        fits &= not rest and 0 < image.length <= layout.tokens
        fits &= max(rows, image.columns) <= (layout.longest_side or layout.tokens)
        rule = f"an image must be a grid of up to {layout.tokens} cells of {layout.cell} pixels"
    if not fits:
        raise InvalidRequestError(rule, "prompt")
