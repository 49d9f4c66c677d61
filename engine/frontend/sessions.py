"""The caller's end of sessions: histories that the core keeps between requests."""

from collections.abc import Collection, Sequence

from headrace.engine.core.messages import CloseSession, ContinueSession, CreateSession, GetSession
from headrace.engine.errors import InvalidRequestError
from headrace.engine.frontend.generation import Generation
from headrace.engine.frontend.router import OutputRouter
from headrace.engine.inputs import Caller
from headrace.engine.outputs import SessionInfo
from headrace.engine.params import SamplingParams
from headrace.engine.transport.client import EngineClient


class Sessions:
    def __init__(self, client: EngineClient, router: OutputRouter) -> None:
        self._client = client
        self._router = router

    async def create(
        self,
        tenant: str = "",
        *,
        sink_tokens: int = 0,
        window_tokens: int = 0,
        eos_token_ids: Collection[int] | None = None,
        adapter: str | None = None,
        shared: bool = False,
    ) -> SessionInfo:
        """Without a window, it attends to everything up to the context length.

        With `shared`, the tenant may take only half of the room that other tenants have left.
        """
        eos = None if eos_token_ids is None else frozenset(eos_token_ids)
        return await self._client.call(
            CreateSession(tenant, sink_tokens, window_tokens, eos, adapter, shared)
        )

    async def info(self, session_id: str, tenant: str = "") -> SessionInfo:
        return await self._client.call(GetSession(session_id, tenant))

    async def close(self, session_id: str, tenant: str = "") -> None:
        await self._client.call(CloseSession(session_id, tenant))

    async def append(
        self,
        session_id: str,
        token_ids: Sequence[int],
        caller: Caller,
        *,
        prompt_logprobs: int | None = None,
    ) -> Generation:
        """Add tokens to the history, and compute them. If this returns, they have been added.

        Aborting the generation only leaves the computing to the next call.
        """
        if not token_ids:
            raise InvalidRequestError("there is nothing to append", "token_ids")
        params = SamplingParams(max_tokens=0, prompt_logprobs=prompt_logprobs)
        return await self._continue(session_id, list(token_ids), params, caller)

    async def generate(self, session_id: str, params: SamplingParams, caller: Caller) -> Generation:
        """Continue the history. What is sampled joins it, EOS included, read or not."""
        _check_params(params)
        return await self._continue(session_id, [], params, caller)

    async def _continue(
        self, session_id: str, token_ids: list[int], params: SamplingParams, caller: Caller
    ) -> Generation:
        generation = self._router.new_generation([token_ids], 1, caller)
        command = ContinueSession(generation.id, session_id, token_ids, params, caller)
        generation.session_before = await self._router.start(generation, command)
        return generation


def _check_params(params: SamplingParams) -> None:
    if params.max_tokens == 0:
        raise InvalidRequestError("max_tokens must be at least 1 in a session", "max_tokens")
    refused = {
        "n": params.n > 1,
        "best_of": params.width > 1,
        "use_beam_search": params.use_beam_search,
        "prompt_logprobs": params.prompt_logprobs is not None,
        "truncate_prompt_tokens": params.truncate_prompt_tokens is not None,
    }
    for name, given in refused.items():
        if given:
            raise InvalidRequestError(f"{name} cannot be used with a session's one history", name)
