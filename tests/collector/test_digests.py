import random

import numpy as np

from kvforensics.collector.sources.decode_batch import DecodeBatch
from kvforensics.collector.sources.digests import Digests


def ids(digests, tokens, context="model"):
    return digests.extend(digests.new_prefix(context), 0, np.array(tokens)).tolist()


def stepwise(digests, new_prefix, tokens):
    batch = DecodeBatch(digests, lambda request: new_prefix)
    return [batch.extend(np.array([1]), np.array([at]), tokens[at : at + 1], False)[0] for at in range(len(tokens))]


def test_ids_are_equal_exactly_as_far_as_the_contexts_are():
    digests = Digests()
    first = ids(digests, [1, 2, 3, 4])
    assert np.equal(first, ids(digests, [1, 2, 9, 4])).tolist() == [True, True, False, False]
    assert not set(first) & set(ids(digests, [2, 1, 3, 4]) + ids(digests, [1, 2, 3, 4], "adapter"))
    assert not set(first) & set(ids(Digests(), [1, 2, 3, 4]))


def test_a_token_at_a_time_gives_the_same_ids():
    digests = Digests()
    new_prefix = digests.new_prefix("model")
    assert stepwise(digests, new_prefix, np.arange(0, 7700, 7)) == ids(digests, range(0, 7700, 7))
    assert ids(digests, range(0, 7700, 7))[600:] == digests.extend(new_prefix, 600, np.arange(4200, 7700, 7)).tolist()


def test_a_batch_gives_the_ids_that_each_chain_would_by_itself():
    digests = Digests()
    chance = random.Random(0)
    batched, alone = ([digests.new_prefix(context) for context in ("m", "m", "n", None)] for _ in range(2))
    batch = DecodeBatch(digests, batched.__getitem__)
    for _ in range(1500):
        requests = chance.sample(range(4), chance.randint(1, 4))
        shifts = chance.choices([0, -2, 1], [500, 1, 5], k=len(requests))
        positions = np.array([max(alone[each].length + shift, 0) for each, shift in zip(requests, shifts, strict=True)])
        tokens = np.array(chance.choices(range(9), k=len(requests)))
        expected = [
            digests.extend(alone[each], positions[row], tokens[row : row + 1])[0] for row, each in enumerate(requests)
        ]
        for repeated in (False, True)[: chance.randint(1, 2)]:
            assert batch.extend(np.array(requests), positions, tokens, repeated).tolist() == expected
        if chance.random() < 0.01:
            batch.remove(requests[0])


def test_an_image_decides_the_ids_from_its_position_on_however_the_tokens_arrive():
    digests = Digests()
    tokens = np.array([1, 2, 9, 4])
    red, blue = (digests.extend(digests.new_prefix("model", {2: content}), 0, tokens) for content in (-77, 78))
    assert (red == blue).tolist() == [True, True, False, False]
    new_prefix = digests.new_prefix("model", {2: -77})
    assert stepwise(digests, new_prefix, tokens) == red.tolist()


def test_one_ids_difference_from_the_last_does_not_give_a_token_away():
    digests = Digests()
    one, other = (np.array(ids(digests, [start, 5]), np.uint64) for start in (1, 2))
    assert np.diff(one) != np.diff(other)
