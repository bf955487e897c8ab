"""Faults and observers for the guard's tests. Like `plants`, they tell the recorder nothing."""

import json
import time
from collections import Counter

from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.radix_cache import RadixKey


def colliding_prefixes(readers, tokens):
    """The prefix cache takes the start of each reader's prompt for `tokens`, when it looks up and when it inserts."""
    starts = []
    admit = Scheduler._add_request_to_queue
    make_key = RadixKey.__init__

    def admitting(self, req, *rest, **options):
        if req.rid in readers:
            starts.append(list(req.origin_input_ids[: len(tokens)]))
        return admit(self, req, *rest, **options)

    def colliding(self, token_ids, *rest, **options):
        if list(token_ids[: len(tokens)]) in starts:
            token_ids = token_ids[:]
            for position, token in enumerate(tokens):
                token_ids[position] = token
        make_key(self, token_ids, *rest, **options)

    Scheduler._add_request_to_queue = admitting
    RadixKey.__init__ = colliding


def long_running(request, after):
    """No fault: once the request has so many tokens its steps are slow, so that others come and go while it runs."""
    run_batch = Scheduler.run_batch

    def slow(self, batch, *rest):
        if any(each.rid == request and len(each.output_ids) > after for each in batch.reqs):
            time.sleep(0.05)
        return run_batch(self, batch, *rest)

    Scheduler.run_batch = slow


def count_requests(path):
    """No fault: at each idle moment, writes what the scheduler itself did with its requests."""
    reqs = []
    admit = Scheduler._add_request_to_queue
    on_idle = Scheduler.on_idle
    counts = Counter()

    def admitting(self, req, *rest, **options):
        reqs.append(req)
        return admit(self, req, *rest, **options)

    def idling(self):
        if reqs and self.is_fully_idle():
            for req in set(reqs):
                counts["requests"] += 1
                counts["aborts"] += type(req.finished_reason).__name__ in ("FINISH_ABORT", "NoneType")
                counts["retractions"] += req.retraction_count
                counts["accepted drafts"] += req.spec_num_correct_drafts
                counts["prefix hits"] += bool(req.cached_tokens)
            reqs.clear()
            with open(path, "w") as note:
                json.dump(counts, note)
        return on_idle(self)

    Scheduler._add_request_to_queue = admitting
    Scheduler.on_idle = idling
