import itertools
import random

import pytest

from kvforensics.api_audit.markers import NOUNS, MarkerMatch, find_markers
from kvforensics.api_audit.options import parse_base_url
from kvforensics.api_audit.prompts import MIN_WORDS, prompt_pair
from kvforensics.api_audit.significance import fisher_p, signed_rank_p
from kvforensics.api_audit.usage import read_usage
from kvforensics.errors import BadInput

MARKER = "apple boat cake desk eagle fox"


@pytest.mark.parametrize(
    ("texts", "words"),
    [
        (["1. Apple\n2. BOAT\n3. cake-desk, **eagle**; fox."], 6),
        (["it is boat cake desk eagle fox"], 5),
        (["apple boat cake desk"], 0),
        (["apple boat desk cake eagle fox"], 0),
        (["pineapple boat cake desk eagle"], 0),
        (["apple boat cake", "desk eagle fox"], 0),
    ],
)
def test_a_match_is_five_whole_words_in_a_row(texts, words):
    assert find_markers(texts, [MARKER]) == ((MarkerMatch(MARKER, words),) if words else ())


def test_a_match_has_forty_bits():
    assert len(set(NOUNS)) == 256


@pytest.mark.parametrize("repeats_marker", [False, True])
def test_a_blanked_prompt_diverges_at_the_marker_and_has_none_of_it(repeats_marker):
    for seed in range(50):
        pair = prompt_pair(random.Random(seed), MIN_WORDS + seed, repeats_marker)
        marked = pair.marked.body.split()
        blanked = pair.blanked.body.split()
        common = next(at for at, (one, other) in enumerate(zip(marked, blanked, strict=True)) if one != other)
        assert marked[common] == pair.marked.marker.split()[0]
        assert len(marked) == MIN_WORDS + seed == common + pair.blanked.new_words
        assert set(NOUNS).isdisjoint(word.strip(".") for word in blanked)


def test_the_signed_rank_test_against_all_flips_of_sign():
    differences = [3, -1, 1, 0, 5, -2, 2, 2, 7]
    ranks = [6, 1.5, 1.5, 7, 4, 4, 4, 8]
    totals = [sum(itertools.compress(ranks, signs)) for signs in itertools.product((0, 1), repeat=8)]
    assert signed_rank_p(differences) == sum(total >= 36 - 1.5 - 4 for total in totals) / 256
    assert (signed_rank_p([]), signed_rank_p([-1] * 9), signed_rank_p([1] * 9)) == (1, 1, 1 / 512)


def test_fishers_test_on_his_tea_cups():
    assert (fisher_p(4, 4, 0, 4), fisher_p(3, 4, 1, 4), fisher_p(0, 0, 0, 0)) == (1 / 70, 17 / 70, 1)


@pytest.mark.parametrize(
    ("path", "base", "api"),
    [
        ("", "/v1", None),
        ("/api/v1/", "/api/v1", None),
        ("/api/paas/v4", "/api/paas/v4", None),
        ("/openai/v1/chat/completions", "/openai/v1", "chat"),
        ("/completions", "", "completions"),
    ],
)
def test_base_urls(path, base, api):
    address, named_api = parse_base_url(f"https://127.0.0.1{path}")
    assert (str(address), named_api) == (f"https://127.0.0.1:443{base}", api)


def test_a_url_needs_its_scheme_so_that_no_key_goes_unencrypted_by_default():
    with pytest.raises(BadInput, match="https://"):
        parse_base_url("127.0.0.1/v1")


@pytest.mark.parametrize(("reasoning", "total", "expected"), [(2000, None, 2032), (20, 152, 52), (20, 132, 32)])
def test_reasoning_is_counted_once(reasoning, total, expected):
    usage = {"prompt_tokens": 100, "completion_tokens": 32, "total_tokens": total}
    usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
    assert read_usage([{"usage": usage}]).completion_tokens == expected


def test_usage_is_found_where_providers_put_it():
    counts = {"usage": {"prompt_tokens": 7}}
    assert [read_usage([event]).prompt_tokens for event in ({"x_groq": counts}, {"choices": [counts]})] == [7, 7]
