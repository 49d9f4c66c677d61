"""A batch is answered by one set of weights, and waits for them."""

import shutil

from tests.batches.batching import ended, line, lines, records, submit, texts, wait_for
from tests.lora.adapters import save_adapter
from tests.tiny import save_llama


def obstacle(client, batch, code):
    return wait_for(client, batch, lambda now: now.errors and now.errors.data[0].code == code)


def test_a_batch_waits_for_its_adapter_and_for_its_weights(start, tiny_llama, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    for seed, name in enumerate(("first", "second")):
        save_adapter(tiny_llama, tmp_path / name, seed)

    def restart(**flags):
        return start(str(model), lora_dir=tmp_path, max_num_seqs=1, **flags)

    def load(path):
        body = {"lora_name": "tuned", "lora_path": path, "load_inplace": True}
        server.http.post("/v1/load_lora_adapter", json=body).raise_for_status()

    # The key's room runs out after some answers, which stops the batch at a known stage.
    content = lines(40, model="tuned", max_tokens=2) + line("typo", model="tunde")
    server = restart(max_stored_bytes=28_000)
    load("first")
    batch = obstacle(server.client, submit(server.client, content), "storage_quota_exceeded")
    server.close()
    assert 0 < batch.request_counts.completed < 20

    save_llama(model, seed=1)
    server = restart()
    load("first")
    stuck = obstacle(server.client, batch, "weights_changed")
    server.close()
    assert "'tiny'" in stuck.errors.data[0].message

    shutil.copytree(tiny_llama, model, dirs_exist_ok=True)
    server = restart()
    obstacle(server.client, batch, "model_not_found")
    load("second")
    waiting = obstacle(server.client, batch, "weights_changed")
    assert waiting.request_counts.completed == stuck.request_counts.completed < 40
    load("first")
    batch, calm = ended(server.client, batch), ended(server.client, submit(server.client, content))
    assert batch.request_counts.to_dict() == {"total": 41, "completed": 40, "failed": 1}
    answers = [texts(records(server.client, each.output_file_id)) for each in (batch, calm)]
    assert answers[0] == answers[1]
