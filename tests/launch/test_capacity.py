"""What is planned for finished sequences at real models' sizes. Pools are driven by hand, so no memory is touched."""

import random

import pytest

from saguaro.config import Settings
from saguaro.kv.changes import Changes
from saguaro.kv.pages import PAGE_SIZE
from saguaro.launch.capacity import Footprint, fit
from saguaro.launch.models import open_target, target_model
from saguaro.machine.device import Cpu
from saguaro.machine.placement import Placement

GB = 10**9
# 16-bit keys and values, and weights of about four bits.
SMOLLM3 = Footprint("SmolLM3-3B", "cpu", 2 * GB, 36 * 4 * 128 * 2 * 2, mapped_bytes=2 * GB)
SMOLLM2 = Footprint("SmolLM2-135M", "cpu", GB // 10, 30 * 3 * 64 * 2 * 2, branch_tokens=4000)
WINDOWED = Footprint("windowed", "cpu", 7 * GB, 65_536, window=1024, recent_bytes_per_token=327_680)
DELTA_NET = Footprint("delta net", "cpu", 6 * GB, 32_768, recent_bytes_per_token=800_000, state_bytes=52_000_000)

TEXT = random.Random(0).choices(range(50_000), k=20_000)
FIRST, SIDE = TEXT[:15_000], TEXT[16_000:]
SECOND = FIRST[:-4] + TEXT[15_000:15_300]


@pytest.fixture
def pools_of(monkeypatch):
    """Plans for `free_bytes`, of which `later_bytes` are still free when the pools are used."""

    def pools(models, free_bytes, later_bytes=None, **settings):
        monkeypatch.setattr("saguaro.launch.capacity.available_memory_bytes", lambda: later_bytes or free_bytes)
        capacity = fit(Settings("t", **settings), 65_536, models, {models[0].device: free_bytes})
        return [capacity.pool(model) for model in models]

    return pools


def read(pool, tokens):
    """Does a prompt's bookkeeping. Returns how many tokens were cached, and the pages that it held."""
    table = pool.table()
    cached = table.share_prefix(tokens)
    assert table.reserve(len(tokens))
    while chunk := tokens[table.length : table.length + Cpu.max_rows]:
        slots = [table.slot(position) for position in range(table.length, table.span(chunk, 0).settled)]
        if pool.hybrid and pool.hybrid.window:
            pool.attach(slots)
        table.advance(slots, Changes())
        table.publish(tokens)
    pages = table.pages
    table.release()
    return cached, pages


@pytest.mark.parametrize("settings", [{}, {"max_num_seqs": 1, "max_model_len": 16_384}], ids=["usual", "one sequence"])
@pytest.mark.parametrize(
    ("models", "free_bytes"),
    [([SMOLLM3, SMOLLM2], 7 * GB), ([WINDOWED], 14 * GB), ([DELTA_NET], 10 * GB)],
    ids=["smollm3", "windowed", "delta net"],
)
def test_a_laptop_keeps_an_agents_prompt_through_a_side_request(pools_of, models, free_bytes, settings):
    for pool in pools_of(models, free_bytes, **settings):
        cached = [read(pool, prompt)[0] for prompt in (FIRST, SIDE, SECOND)]
        assert cached == [0, 0, 14_992]


def test_many_side_requests_do_not_evict_a_resume_point_where_there_is_room(pools_of):
    [pool] = pools_of([DELTA_NET], 30 * GB)
    for prompt in (FIRST, *(SIDE[start : start + 1000] for start in range(20))):
        read(pool, prompt)
    assert read(pool, SECOND)[0] == 14_992


@pytest.mark.parametrize("later_gb", [3, 4])
def test_pages_stop_growing_when_others_have_taken_the_memory(pools_of, later_gb):
    [pool] = pools_of([SMOLLM3], 30 * GB, later_bytes=later_gb * GB)
    pages = {page for start in range(12) for page in read(pool, SIDE[start:])[1]}
    touched_bytes = len(pages) * PAGE_SIZE * SMOLLM3.kv_bytes_per_token
    assert touched_bytes == pytest.approx(later_gb * GB - SMOLLM3.mapped_bytes, rel=0.01)


@pytest.mark.parametrize(("backend", "is_mapped"), [("auto", True), ("torch", False)])
def test_mapped_weights_still_count_once_they_are_loaded(target, backend, is_mapped):
    settings = Settings(target, backend=backend)
    model = target_model(settings, open_target(settings), "cpu", {})
    weight_bytes = model.footprint().weight_bytes
    model.loaded(Placement("cpu", 1))
    assert model.footprint().mapped_bytes == (weight_bytes if is_mapped else 0)


@pytest.mark.parametrize("model", [WINDOWED, DELTA_NET], ids=lambda model: model.name)
def test_resume_points_give_way_when_others_have_taken_the_memory(pools_of, model):
    def cached_after_side_requests(later_bytes):
        # The pool is so large that even a small share of its pages holds every prompt.
        [pool] = pools_of([model], 100 * GB, later_bytes)
        for start in range(6):
            read(pool, SIDE[start : start + 600])
        table = pool.table()
        return table.share_prefix(SIDE[:700]), table.matched

    assert cached_after_side_requests(100 * GB) == (592, 592)
    assert cached_after_side_requests(GB) == (0, 592)


@pytest.mark.parametrize("settings", [{}, {"max_num_seqs": 1}, {"kv_cache_tokens": 400_000, "max_num_seqs": 1}])
def test_a_gpu_has_room_for_all_that_its_pool_takes_at_once(pools_of, settings):
    model = Footprint("delta net", "cuda:0", 6 * GB, 32_768, recent_bytes_per_token=80_000, state_bytes=52_000_000)
    [pool] = pools_of([model], 20 * GB, **settings)
    taken = pool.pages * PAGE_SIZE * model.kv_bytes_per_token + pool.state_count * model.state_bytes
    taken += pool.recent_slots * model.recent_bytes_per_token
    assert model.weight_bytes + taken <= 20.01 * GB
    assert [read(pool, prompt)[0] for prompt in (FIRST, SIDE, SECOND)][-1] == 14_992
