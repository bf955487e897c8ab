from kvforensics.check.health import PrefixHits


def test_hits_end_at_the_prompts_length_and_at_the_first_write():
    hits = PrefixHits()
    assert [hits.claim(1, prompt_length=6, shared=4) for _ in range(3)] == [4, 2, 0]
    hits.write(2)
    assert hits.claim(2, prompt_length=5, shared=4) == 0
    assert (hits.prompt_tokens, hits.hit_tokens) == (11, 6)


def test_a_request_that_outlives_a_checkpoint_is_counted_once():
    hits = PrefixHits()
    hits.claim(2, prompt_length=6, shared=0)
    hits.write(2)
    hits.renumber(already_counted=[1])
    assert hits.claim(1, prompt_length=6, shared=4) == 0
    assert hits.claim(2, prompt_length=5, shared=4) == 4
    assert hits.prompt_tokens == 11
