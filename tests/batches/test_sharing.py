"""The default data folder, and servers that use one folder at the same time."""

import openai
import pytest

from headrace.app.process.announce import ready_message
from headrace.app.storage.default_folder import default_folder
from tests.app.completing import error_of, held
from tests.batches.batching import ended, lines, records, submit, upload, wait_for

SHORT = {"max_output_tokens": 3, "temperature": 0}


def test_a_restart_on_another_port_finds_everything(start, ledger, data_home):
    old = start(ledger, data_dir=None)
    response = old.client.responses.create(input="a", store=True, **SHORT)
    with held(ledger):
        batch = submit(old.client, lines(3))
        old.on_loop(old.service.stop)
    old.close()
    new = start(data_dir=None)
    assert f"data      {data_home}/data\n  resumed   {batch.id}\n" in ready_message(new.service)
    assert new.client.responses.retrieve(response.id) == response
    assert ended(new.client, batch).request_counts.completed == 3


def test_two_servers_with_defaults_both_work_and_each_runs_its_own_batches(start, ledger):
    one, two = start(ledger, data_dir=None), start(data_dir=None, served_model_name="two")
    first = one.client.responses.create(input="a", **SHORT)
    second = two.client.responses.create(input="b", previous_response_id=first.id, **SHORT)
    assert one.client.responses.retrieve(second.id) == second
    with held(ledger):
        slow = submit(one.client, lines(3))
        quick = ended(one.client, submit(two.client, lines(2)))
        assert {
            r["response"]["body"]["model"] for r in records(one.client, quick.output_file_id)
        } == {"two"}
        assert wait_for(two.client, slow, lambda now: now.in_progress_at).status == "in_progress"
        two.client.batches.cancel(slow.id)
        assert ended(two.client, slow).request_counts.failed == 3


def test_in_a_rolling_restart_the_new_server_serves_and_takes_over(start, ledger):
    old = start(ledger)
    before = old.client.responses.create(input="a", **SHORT)
    new = start()
    meanwhile = old.client.responses.create(input="b", **SHORT)
    assert [new.client.responses.retrieve(r.id) for r in (before, meanwhile)] == [before, meanwhile]
    with held(ledger):
        batch = wait_for(new.client, submit(old.client, lines(3)), lambda now: now.in_progress_at)
        old.on_loop(old.service.stop)
    old.close()
    assert ended(new.client, batch).request_counts.completed == 3
    assert new.client.responses.retrieve(meanwhile.id) == meanwhile


def test_a_default_folder_follows_its_keys_or_else_its_port():
    ada, bob = default_folder(["ada"], 8000), default_folder(["bob"], 8001)
    assert len({ada, bob, default_folder([], 8000)}) == 3
    assert default_folder(["ada", "added"], 9000) == ada
    assert default_folder(["stranger"], 8000) not in (ada, bob)  # ada has left that port
    assert default_folder(["replaced"], 9000) == ada
    assert default_folder(["bob"], 9000) == bob


def test_two_keys_that_once_used_one_port_never_share_a_folder():
    first = default_folder(["ada"], 8000)
    assert default_folder(["bob"], 8000) == first  # as far as can be told, a replaced key
    second = default_folder(["ada"], 8001)
    assert second != first
    assert (default_folder(["bob"], 8002), default_folder(["ada"], 8003)) == (first, second)


def test_a_server_without_storage_refuses_to_keep_and_names_the_overlay(start, data_home):
    server = start(data_dir=None, storage=False)
    with pytest.raises(openai.BadRequestError, match="overlays/batches"):
        upload(server.client, lines(1))
    for path, body in [
        ("/v1/batches", {"input_file_id": "file-1", "endpoint": "/v1/completions"}),
        ("/v1/responses", {"input": "a", "store": True}),
        ("/v1/responses", {"input": "a", "background": True}),
        ("/v1/conversations", {}),
        ("/v1/responses", {"input": "a", "previous_response_id": "resp_1"}),
    ]:
        assert error_of(server.http.post(path, json=body), 400)["code"] == "storage_disabled"
    assert server.http.post("/v1/responses", json={"input": "a", **SHORT}).json()["store"] is False
    assert not data_home.exists()
