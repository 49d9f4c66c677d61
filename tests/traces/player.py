"""Plays a trace against one server, and holds every reply to a plain server's."""

import asyncio
import json
import time
from collections import Counter
from contextlib import AsyncExitStack, contextmanager, suppress
from functools import partial

import httpx

from tests.traces.generator import KEYS, SWAPPED, Batch, Call, Kill, Reset, Session, Swap
from tests.traces.replies import Reply, receive
from tests.traces.server import authorization


class Player:
    def __init__(self, server, plain, patience=60):
        self.seen = Counter()  # what the traces really did
        self._server = server
        self._plain = plain
        self._patience = patience  # seconds for a reply, and for the gauges to fall
        self._swapped = {"c"}  # what that name may mean now: two things, during a swap
        self._watchers = []  # for each call in flight, all that the name has meant since it began

    async def play(self, trace):
        self._checks = []  # each asks the plain server, once the trace is over
        self._undisturbed = asyncio.Lock()  # a kill waits for calls that cannot be repeated
        self._serving = asyncio.Event()
        self._serving.set()
        async with AsyncExitStack() as self._clients:
            self._connect()
            async with asyncio.TaskGroup() as tasks:
                for event in trace:
                    tasks.create_task(self._perform(event))
            await self._assert_idle()
            self._alone = self._client(self._plain, "web")
            for event, check in self._checks:
                with _naming(event):
                    await check()
        assert not self._server.log, f"the server logged:\n{''.join(self._server.log)}"

    def _client(self, server, key):
        options = {"timeout": self._patience, "trust_env": False, "verify": False}
        http = httpx.AsyncClient(base_url=server.url, headers=authorization(key), **options)
        self._clients.push_async_callback(http.aclose)
        return http

    def _connect(self):
        self._http = {key: self._client(self._server, key) for key in KEYS}

    async def _perform(self, event):
        await asyncio.sleep(event.at)
        await self._serving.wait()
        handler = {
            Call: self._call,
            Session: self._session,
            Batch: self._batch,
            Swap: self._swap,
            Reset: self._reset,
            Kill: self._kill,
        }[type(event.action)]
        with _naming(event):
            await handler(event)

    @contextmanager
    def _may_be_killed(self):
        """Excuses a broken connection only if the server was killed meanwhile."""
        kills = self._server.kills
        try:
            yield
        except httpx.TransportError:
            if self._server.kills == kills:
                raise
            self.seen["cut off by a kill"] += 1

    @contextmanager
    def _watching(self, body):
        """Yields the adapters that the request may get, by the plain server's names for them."""
        if body.get("model") != SWAPPED:
            yield {body.get("model", "tiny")}
            return
        self._watchers.append(possible := set(self._swapped))
        try:
            yield possible
        finally:
            self._watchers = [other for other in self._watchers if other is not possible]

    @contextmanager
    def _swapping_to(self, adapter):
        for possible in (self._swapped, *self._watchers):
            possible.add(adapter)
        yield
        self._swapped = {adapter}

    async def _call(self, event):
        call, reply = event.action, Reply()
        seconds = call.hang_up / 100 if call.hang_up and not call.body["stream"] else None
        with self._watching(call.body) as models, self._may_be_killed(), suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await receive(self._http[event.key], call.path, call.body, reply, call.hang_up)
        self.seen["hang-ups"] += bool(call.hang_up and not reply.complete)
        if reply.status is not None and not (reply.status == 404 and None in models):
            self._checks.append((event, partial(self._check, call.path, call.body, models, reply)))

    async def _check(self, path, body, models, reply):
        async def difference(model):
            alone = body | {"model": model} | ({"stream": False} if "stream" in body else {})
            expected = await receive(self._alone, path, alone, Reply())
            assert expected.choices, f"the plain server answered {expected.error}"
            return reply.difference(expected)

        if reply.status != 404 and not reply.complete and not reply.choices and not reply.error:
            return
        await _assert_one_agrees(models, difference)
        self.seen["replies compared"] += 1

    async def _session(self, event):
        http, session, turns = self._http[event.key], event.action, []
        with self._may_be_killed():
            with self._watching(session.settings) as models:
                created = await http.post("/v1/sessions", json=session.settings)
            if _is_fair_refusal(created, session.settings, models):
                return
            url = f"/v1/sessions/{_json(created)['id']}"
            self._checks.append((event, partial(self._check_session, session, models, turns)))
            for token_ids, call in session.turns:
                before = _json(await http.post(f"{url}/append", json={"token_ids": token_ids}))
                turns.append((token_ids, body := dict(call.body), reply := Reply()))
                await receive(http, f"{url}/generate", body, reply, call.hang_up)
                if not reply.complete and not reply.error:  # it keeps what it had sampled
                    while not (after := _json(await http.get(url)))["idle_seconds"]:
                        await asyncio.sleep(0.005)
                    body["max_tokens"] = after["history_tokens"] - before["history_tokens"]
            _json(await http.delete(url))

    async def _check_session(self, session, models, turns):
        async def difference(model):
            http, settings = self._alone, session.settings | {"model": model}
            url = f"/v1/sessions/{_json(await http.post('/v1/sessions', json=settings))['id']}"
            found = None
            for index, (token_ids, body, reply) in enumerate(turns):
                _json(await http.post(f"{url}/append", json={"token_ids": token_ids}))
                expected = await receive(http, f"{url}/generate", body | {"stream": False}, Reply())
                assert expected.choices, f"the plain server answered {expected.error}"
                if found := reply.difference(expected):
                    found = f"turn {index}, {found}"
                    break
            _json(await http.delete(url))
            return found

        await _assert_one_agrees(models, difference)
        kind = "windowed" if "window_tokens" in session.settings else "full"
        self.seen[f"turns of {kind} sessions"] += len(turns)

    async def _batch(self, event):
        """It goes on after a kill, and each of its lines is answered once."""
        path, bodies = "/v1/completions", event.action.bodies
        lines = (
            json.dumps({"custom_id": str(index), "method": "POST", "url": path, "body": body})
            for index, body in enumerate(bodies)
        )

        async def request(method, url, **options):
            async with self._undisturbed:
                response = await self._http[event.key].request(method, url, **options)
            assert response.is_success, response.text
            return response

        files = {"file": ("in.jsonl", "\n".join(lines).encode())}
        file = (await request("POST", "/v1/files", files=files, data={"purpose": "batch"})).json()
        order = {"input_file_id": file["id"], "endpoint": path, "completion_window": "24h"}
        batch = (await request("POST", "/v1/batches", json=order)).json()
        async with asyncio.timeout(3 * self._patience):
            while batch["status"] in ("validating", "in_progress", "finalizing"):
                await asyncio.sleep(0.05)
                batch = (await request("GET", f"/v1/batches/{batch['id']}")).json()
        assert batch["request_counts"]["completed"] == len(bodies), batch
        output = await request("GET", f"/v1/files/{batch['output_file_id']}/content")
        for body, line in zip(bodies, output.content.splitlines(), strict=True):
            response = json.loads(line)["response"]
            (reply := Reply(response["status_code"], complete=True)).add(response["body"])
            models = {body.get("model", "tiny")}
            self._checks.append((event, partial(self._check, path, body, models, reply)))
        self.seen["lines of batches"] += len(bodies)

    async def _swap(self, event):
        adapter, body = event.action.adapter, {"lora_name": SWAPPED}
        async with self._undisturbed:
            if adapter is None and self._swapped == {None}:
                return
            path = "/v1/load_lora_adapter" if adapter else "/v1/unload_lora_adapter"
            body |= {"lora_path": adapter, "load_inplace": True} if adapter else {}
            with self._swapping_to(adapter):
                response = await self._http[event.key].post(path, json=body)
        assert response.is_success, response.text
        self.seen["swaps"] += 1

    async def _reset(self, event):
        async with self._undisturbed:
            _json(await self._http[event.key].post("/reset_prefix_cache"))
        self.seen["resets"] += 1

    async def _kill(self, event):
        async with self._undisturbed:
            self._serving.clear()
            with self._swapping_to("c"):  # a restart forgets what was loaded
                await asyncio.to_thread(self._server.kill_and_restart)
            self._connect()
            self._serving.set()
        self.seen["kills"] += 1

    async def _assert_idle(self):
        deadline = time.monotonic() + self._patience
        while raised := self._server.raised_gauges():
            assert time.monotonic() < deadline, f"gauges did not return to zero: {raised}"
            await asyncio.sleep(0.02)


async def _assert_one_agrees(models, difference):
    """A request that raced a swap may have had either adapter, but only one of them."""
    found = {}
    for model in sorted(models - {None}):
        if (found.setdefault(model, await difference(model))) is None:
            return
    raise AssertionError(f"the reply differs from the plain server's: {found}")


def _is_fair_refusal(response, settings, models):
    """The adapter was unloaded, or the window has no room in the cache or no use in the model."""
    if response.is_success:
        return False
    error = response.json()["error"]
    if response.status_code == 404:
        return None in models
    is_about_window = error["code"] == "session_limit" or error["param"] == "window_tokens"
    return is_about_window and "window_tokens" in settings


def _json(response):
    assert response.is_success, response.text
    return response.json()


@contextmanager
def _naming(event):
    try:
        yield
    except Exception as error:
        error.add_note(f"in {event}")
        raise
