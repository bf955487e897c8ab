"""With one cache group, the journal reads new blocks from the scheduler's tables. No engine is needed to test that."""

from array import array
from types import SimpleNamespace

import pytest

from kvforensics.engines.vllm.journal import JOURNAL_ATTRIBUTE, Journal
from kvforensics.events.model import Kind


class FullAttentionManager:
    def __init__(self):
        self.req_to_blocks = {}
        self.block_pool = SimpleNamespace(free_block_queue=self)

    @property
    def num_free_blocks(self):
        return 100 - len({block.block_id for table in self.req_to_blocks.values() for block in table})


class Request:
    num_prompt_tokens = 3
    lora_request = None
    prompt_embeds = None
    cache_salt = None
    resumable = False
    mm_features = ()

    def __init__(self, request_id):
        self.request_id = request_id
        self._all_token_ids = array("i", [7, 8, 9])


def blocks(*block_ids):
    return [SimpleNamespace(block_id=block_id, is_null=False) for block_id in block_ids]


class Scheduler:
    """Requests a, b and c have the numbers 1, 2 and 3. a holds block 1, and b holds block 2."""

    hash_block_size = 16
    parallel_config = SimpleNamespace(tensor_parallel_size=1, pipeline_parallel_size=1, prefill_context_parallel_size=1)

    def __init__(self):
        manager = FullAttentionManager()
        self.tables = manager.req_to_blocks
        self.requests = {}
        self.kv_cache_manager = SimpleNamespace(coordinator=SimpleNamespace(single_type_managers=[manager]))
        self.journal = Journal(SimpleNamespace(source=SimpleNamespace(losses=0), info={}), self, None)
        for name in "abc":
            request = Request(name)
            self.journal.add_request(self, request)
            self.requests[name] = request
        self.tables |= {"a": blocks(1), "b": blocks(2)}
        self.entries()

    def entries(self, said_to_grow="", new=()):
        running = SimpleNamespace(req_ids=list(said_to_grow), new_block_ids=[([99],)] * len(said_to_grow))
        output = SimpleNamespace(scheduled_new_reqs=new, scheduled_cached_reqs=running)
        self.journal.schedule(self, output)
        return getattr(output, JOURNAL_ATTRIBUTE)

    def allocate_slots(self, request, hit, new):
        self.journal.touch(None, hit)
        self.tables[request.request_id] = list(hit)
        self.journal.allocate_new_computed_blocks(None, request.request_id, (hit,), 2, 0, None)
        self.tables[request.request_id] += new

    def free(self, name):
        freeing = self.journal.free(None, self.requests[name])
        next(freeing)
        self.journal.free_blocks(None, reversed(self.tables.pop(name)))
        freeing.close()


@pytest.mark.parametrize("said_to_grow", ["b", "", "a", "abc"])
def test_the_tables_say_what_is_new_whatever_the_scheduler_output_says(said_to_grow):
    scheduler = Scheduler()
    scheduler.tables["b"] += blocks(5)
    assert scheduler.entries(said_to_grow) == [("grow", [2], [5])]
    assert scheduler.entries(said_to_grow) == []


def test_a_block_is_allocated_before_it_is_shared_and_a_hit_is_not_new():
    scheduler = Scheduler()
    scheduler.tables["a"] += blocks(3)
    scheduler.allocate_slots(scheduler.requests["c"], scheduler.tables["a"], blocks(4, 5))
    *claims, (_, number, tokens, _) = scheduler.entries("a", [SimpleNamespace(req_id="c", num_computed_tokens=2)])
    assert claims == [("grow", [1], [3]), ("claim", 3, Kind.SHARE, [1, 3]), ("allocate", 3, 0, [4, 5])]
    assert (number, list(tokens)) == (3, [7, 8])


def test_a_request_that_is_preempted_as_another_grows_by_as_much():
    scheduler = Scheduler()
    scheduler.tables["b"] += blocks(3)
    scheduler.free("b")
    scheduler.tables["a"] += blocks(3, 2)
    assert scheduler.entries() == [("grow", [2], [3]), ("claim", 2, Kind.RELEASE, [2, 3]), ("allocate", 1, 0, [3, 2])]
    scheduler.tables["b"] = blocks(6)
    assert scheduler.entries() == [("grow", [2], [6])]


def test_a_request_that_loses_its_blocks_between_steps_starts_a_new_table():
    scheduler = Scheduler()
    scheduler.free("b")
    scheduler.tables["b"] = blocks(6)
    assert scheduler.entries() == [("claim", 2, Kind.RELEASE, [2]), ("grow", [2], [6])]


def test_a_copy_that_replaces_a_shared_block_is_new():
    scheduler = Scheduler()
    scheduler.allocate_slots(scheduler.requests["c"], blocks(1), [])
    scheduler.journal.apply_cow(None, "c", 0, *blocks(1, 4))
    scheduler.tables["c"] = blocks(4, 5)
    assert scheduler.entries() == [("claim", 3, Kind.SHARE, [1]), ("fork", 3, 1, 4), ("allocate", 3, 0, [4, 5])]


def test_a_hit_whose_hook_failed_is_a_gap_and_no_second_allocation():
    scheduler = Scheduler()
    scheduler.tables["c"] = blocks(1, 4)
    scheduler.journal.source.losses += 1
    assert scheduler.entries() == [("lose",)]
    assert scheduler.entries() == []
