import numpy as np

from kvforensics.collector.digests import Digests


def ids(digests, tokens, context="model"):
    return digests.extend(digests.chain(context), 0, np.array(tokens)).tolist()


def test_ids_are_equal_exactly_as_far_as_the_contexts_are():
    digests = Digests()
    first = ids(digests, [1, 2, 3, 4])
    assert np.equal(first, ids(digests, [1, 2, 9, 4])).tolist() == [True, True, False, False]
    assert not set(first) & set(ids(digests, [2, 1, 3, 4]) + ids(digests, [1, 2, 3, 4], "adapter"))
    assert not set(first) & set(ids(Digests(), [1, 2, 3, 4]))


def test_a_token_at_a_time_gives_the_same_ids():
    digests = Digests()
    chain = digests.chain("model")
    stepwise = [digests.extend_each([chain], np.array([at]), np.array([at * 7]))[0] for at in range(100)]
    assert stepwise == ids(digests, range(0, 700, 7))


def test_an_image_decides_the_ids_from_its_position_on_however_the_tokens_arrive():
    digests, tokens = Digests(), np.array([1, 2, 9, 4])
    red, blue = (digests.extend(digests.chain("model", {2: content}), 0, tokens) for content in (-77, 78))
    assert (red == blue).tolist() == [True, True, False, False]
    chain = digests.chain("model", {2: -77})
    assert [digests.extend_each([chain], np.array([at]), tokens[at : at + 1])[0] for at in range(4)] == red.tolist()


def test_one_ids_difference_from_the_last_does_not_give_a_token_away():
    digests = Digests()
    one, other = (np.array(ids(digests, [start, 5]), np.uint64) for start in (1, 2))
    assert np.diff(one) != np.diff(other)
