import numpy as np

from kvforensics.collector.sources import decode_batch
from kvforensics.collector.sources.decode_batch import RequestLookup


def test_it_asks_once_for_each_request_until_that_is_forgotten():
    asked = []
    doubled = RequestLookup(lambda request: asked.append(request) or 2 * request)
    assert doubled(np.array([0, 1, 2])).tolist() == [0, 2, 4]
    assert doubled(np.array([2, 3, 0])).tolist() == [4, 6, 0]
    doubled.forget(2)
    doubled(np.array([1, 2]))
    doubled.clear()
    doubled(np.array([1]))
    assert asked == [0, 1, 2, 3, 2, 1]


def test_requests_that_collide_keep_their_own_values():
    requests = 5 + decode_batch._LOOKUP_SIZE * np.arange(3)
    negated = RequestLookup(lambda request: -request)
    for batch in (requests, requests, requests[::-1], requests[1:2]):
        assert negated(batch).tolist() == (-batch).tolist()
