"""The disk tier, across restarts and with files in every state."""

import errno
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest

from headrace.engine.backends.cpu._native import instruction_sets
from headrace.engine.cache.events import BlockKey
from headrace.engine.errors import GenerationError, StartupError
from headrace.engine.inputs import Caller
from headrace.engine.tiers import disk
from headrace.engine.tiers.disk import DiskStore
from tests.models.checks import GREEDY, edit_config, random_ids, refusal, start
from tests.tiers.support import answer, ask, block_files, push_out, tier
from tests.tiny import save_llama

FIXTURE = Path(__file__).parent / "kv-cache-v1"


@pytest.fixture
def restart(open_engine, tmp_path):
    engines = []

    def restart(**options):
        if engines:
            engines[-1].close()
        engines.append(open_engine(kv_cache_dir=tmp_path / "kv", **options)[0])
        return engines[-1]

    return restart


def failing(code):
    def fail(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return fail


async def test_a_prompt_survives_a_restart_in_files_of_its_owner(restart, tmp_path, expected):
    await ask(restart())
    result = await ask(restart(kv_cache_tokens=256, max_num_seqs=2, max_wait=5))
    assert (answer(result), result.prompt.cached_tokens) == (expected, 40)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert modes == {0o600, 0o700}


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "a bit": lambda path, other: flip_a_bit(path),
    "cut short": lambda path, other: os.truncate(path, 40),
    "empty": lambda path, other: os.truncate(path, 0),
    "gone": lambda path, other: path.unlink(),
    "another block": lambda path, other: shutil.copy(other, path),
    "all gone": lambda path, other: shutil.rmtree(path.parents[1]),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_block_is_a_miss_and_is_mended(restart, tmp_path, expected, damage):
    await ask(engine := restart())
    files = sorted(block_files(tmp_path), key=lambda path: -path.stat().st_mtime_ns)
    await push_out(engine)
    DAMAGE[damage](files[6], files[2])
    result = await ask(engine)
    assert answer(result) == expected
    assert result.prompt.cached_tokens == (0 if damage == "all gone" else 6 * 4)
    assert tier(engine, "disk").failures == 1
    await push_out(engine)
    result = await ask(engine)
    assert (answer(result), result.prompt.cached_tokens) == (expected, 40)


async def test_the_limit_holds_and_evicts_the_oldest_from_its_end(restart, tmp_path):
    await ask(engine := restart())
    await push_out(engine)
    (notes := tmp_path / "kv" / disk.FOLDER / "notes.txt").write_text("not ours")
    engine = restart(kv_cache_dir_gib=20 * 4096 / 2**30)
    assert len(block_files(tmp_path)) == 20 + 1
    assert (await ask(engine)).prompt.cached_tokens == (20 - 15) * 4
    assert len(block_files(tmp_path)) == 20 + 1
    assert tier(engine, "disk").used_bytes == 20 * 4096
    assert notes.exists()


async def test_a_flush_clears_every_tier_and_every_fingerprint_of_one_key(restart, tmp_path):
    await ask(restart(block_size=2))
    await ask(engine := restart(kv_offload_gib=0.001), caller=(bob := Caller("bob")))
    await ask(engine)
    engine.flush_cache()
    await engine.cache_flushed()
    assert len(block_files(tmp_path)) == 11
    assert tier(engine, "host").used_bytes == 11 * 64
    assert (await ask(engine)).prompt.cached_tokens == 0
    assert (await ask(engine, caller=bob)).prompt.cached_tokens == 40


async def test_a_full_disk_harms_no_request(restart, tmp_path, expected, monkeypatch, caplog):
    engine = restart()
    with monkeypatch.context() as patch:
        patch.setattr(disk, "_create", lambda path: os.open("/dev/full", os.O_WRONLY))
        assert answer(await ask(engine)) == expected
    assert caplog.text.count("No space left on device") == 1
    assert (block_files(tmp_path), tier(engine, "disk").used_bytes) == ([], 0)
    await ask(engine)
    assert len(block_files(tmp_path)) == 11


async def test_a_deleted_folder_is_made_again(restart, tmp_path, expected):
    engine = restart()
    await push_out(engine)
    shutil.rmtree(tmp_path / "kv")
    await ask(engine)
    on_disk = sum(disk._in_pages(path.stat().st_size) for path in block_files(tmp_path))
    assert tier(engine, "disk").used_bytes == on_disk
    with pytest.raises(BlockingIOError):
        DiskStore(tmp_path / "kv", 1 << 20, 1, b"")
    result = await ask(restart())
    assert (answer(result), result.prompt.cached_tokens) == (expected, 40)


async def test_a_read_only_disk_still_gives_its_blocks(restart, expected, monkeypatch):
    await ask(restart())
    for owner, name in ((disk, "_create"), (os, "unlink"), (os, "utime"), (os, "chmod")):
        monkeypatch.setattr(owner, name, failing(errno.EROFS))
    await push_out(engine := restart())
    result = await ask(engine)
    assert (answer(result), result.prompt.cached_tokens) == (expected, 40)

    engine.flush_cache()
    with pytest.raises(GenerationError, match="could not be deleted: Read-only file system"):
        await engine.cache_flushed()
    assert (await ask(engine)).prompt.cached_tokens == 0


async def test_a_folder_that_cannot_be_made(restart, expected, monkeypatch):
    monkeypatch.setattr(os, "mkdir", failing(errno.ENOSPC))
    assert answer(await ask(engine := restart())) == expected
    assert "There is no disk tier" in engine.warnings[-1]
    monkeypatch.setattr(os, "mkdir", failing(errno.EACCES))
    with pytest.raises(StartupError, match="cannot be used: Permission denied"):
        restart()


def test_settings_that_cannot_work_are_refused(tiny_llama, tmp_path):
    with start(tiny_llama, kv_cache_dir=tmp_path):
        assert "another server is using" in refusal(tiny_llama, kv_cache_dir=tmp_path)
    assert "less than one block" in refusal(tiny_llama, kv_offload_gib=1e-7)
    assert "GiB that are free" in refusal(tiny_llama, kv_offload_gib=1e6)
    assert "prefix caching" in refusal(tiny_llama, kv_offload_gib=1, enable_prefix_caching=False)


def test_only_the_same_weights_flags_and_kernels_get_a_block(tmp_path, monkeypatch):
    save_llama(model := tmp_path / "model")
    save_llama(draft := tmp_path / "draft", seed=2)

    def run(folder=model, backend="cpu", **options):
        with start(folder, backend, kv_cache_dir=tmp_path / "kv", **options) as engine:
            engine.core.tiers.tiers[0].meter.seconds = 0  # this model computes quicker than a disk
            (result,) = engine.generate([random_ids(70)], GREEDY)
        return result.prompt.cached_tokens, answer(result)

    _, cold = run()
    assert run(shutil.copytree(model, tmp_path / "moved"), threads=1) == (64, cold)
    assert run(dtype="bfloat16")[0] == 0
    assert run(quantization="int8")[0] == 0
    assert run(hf_overrides={"rms_norm_eps": 0.1})[0] == 0
    assert run(backend="reference")[0] == 0
    if other_sets := instruction_sets()[1:]:
        with monkeypatch.context() as patch:
            patch.setenv("HEADRACE_CPU_ISA", other_sets[0])
            assert run()[0] == 0
    assert [run(draft_model=str(draft)) for _ in range(2)] == [(0, cold), (64, cold)]
    edit_config(draft, rms_norm_eps=0.1)
    assert run(draft_model=str(draft))[0] == 0
    save_llama(model, seed=1)
    assert run()[0] == 0


def test_version_1_is_read_and_written(tmp_path):
    keys = [BlockKey("alice", bytes([n]) * 16, n) for n in range(2)]
    rows, row = np.arange(128, dtype=np.uint8).reshape(2, 64), np.empty(64, np.uint8)
    old = DiskStore(shutil.copytree(FIXTURE, tmp_path / "old"), 1 << 20, 64, b"f" * 16)
    assert all(map(old.has, keys))
    assert [row.tolist() for _ in old.read(keys, row)] == rows.tolist()

    new = DiskStore(tmp_path / "new", 1 << 20, 64, b"f" * 16)
    for key, block in zip(keys, rows, strict=True):
        assert new.write(key, lambda out, block=block: not np.copyto(out, block))
    written, kept = (
        {path.relative_to(root): path.read_bytes() for path in block_files(root)}
        for root in (tmp_path / "new", FIXTURE)
    )
    assert written == kept
    old.close()
    new.close()
