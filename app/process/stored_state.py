"""What a server keeps under --data-dir, from its start to its end."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from starlette.datastructures import State

from headrace.app.batches.endpoints import Endpoints
from headrace.app.batches.service import BatchService
from headrace.app.gateway.gateway import Gateway
from headrace.app.openai.responses.archive import ArchivedResponses
from headrace.app.storage.data_dir import DataDir, default_path


@asynccontextmanager
async def stored_state(gateway: Gateway, state: State, port: int) -> AsyncIterator[BatchService]:
    """Puts the stores in `state`, where the routes find them."""
    settings = gateway.settings
    folder = DataDir(settings.data_dir or default_path(port))
    async with AsyncExitStack() as stack:
        stack.callback(folder.release)
        if settings.data_dir:  # by default, no conversation is written to a disk
            state.responses = responses = ArchivedResponses(settings.responses_store_bytes, folder)
            await responses.start()
            stack.push_async_callback(responses.close)
        state.batches = batches = BatchService(Endpoints(gateway, state), folder)
        stack.push_async_callback(batches.close)
        batches.start()
        yield batches
