"""What a model on the tuned path will hold in memory, from its configuration alone."""

from dataclasses import dataclass

from headrace.engine.backends.kv_cache import dense_token_bytes
from headrace.engine.cache.specs import RecurrentState
from headrace.engine.models.plan import DecoderPlan


@dataclass(frozen=True)
class Footprint:
    """Of one rank's cache, and of the whole decoder's weights without any encoder's."""

    parameters: int  # without those that stay in their files
    active_parameters: int  # that one token is multiplied by, the head included
    token_bytes: int  # of the cache, for each token of a sequence
    window_bytes: int  # at most, for each sequence, in the layers that have a sliding window
    state_bytes: int  # for each sequence, in its recurrent layers

    @classmethod
    def of(cls, plan: DecoderPlan, itemsize: int) -> "Footprint":
        """`itemsize` is that of the cache's floats."""
        token_bytes = window_bytes = state_floats = 0
        for spec in plan.cache_specs().values():
            if isinstance(spec, RecurrentState):
                state_floats += spec.floats
            elif spec.window:
                window_bytes += spec.window * dense_token_bytes(spec, itemsize)
            else:
                token_bytes += dense_token_bytes(spec, itemsize)
        active = plan.multiplies + plan.config.vocab_size * plan.config.hidden_size
        held = plan.parameter_count - plan.mapped_count
        return cls(held, active, token_bytes, window_bytes, 4 * state_floats)
