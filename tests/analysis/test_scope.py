import json
import random
from collections import deque

import pandas as pd
import pytest

import kvforensics
from kvforensics import scope
from kvforensics.errors import BadInput
from tests.support import ROOT

LIMIT = 250
SLOTS = 2000
START = 1_787_000_000
LOG = """ray_id,request_id,tenant,start_time,end_time,prompt_tokens,model
g1,r1,early,2026-12-01T10:00:01Z,2026-12-01T10:00:09Z,40,glm
g2,r2,filler,2026-12-10T10:00:01Z,2026-12-10T10:00:09Z,200,glm
g3,r3,,2026-12-11T10:00:01Z,2026-12-11T10:00:09Z,30,glm
g4,r4,elsewhere,2026-12-12T10:00:01Z,2026-12-12T10:00:09Z,10,other
g5,r5,long,2026-12-20T10:00:01Z,2026-12-20T10:00:09Z,900,glm
g6,r6,edge,2026-12-21T10:00:01Z,2026-12-21T10:00:09Z,250,glm
g7,beta-1,beta,2026-12-25T10:09:35Z,2026-12-25T10:09:39Z,253,glm
g8,r8,after,2026-12-26T10:00:01Z,2026-12-26T10:00:09Z,40,glm
"""


@pytest.fixture(scope="module")
def incident():
    return kvforensics.open(*(ROOT / "captures/incident-0.5.19").iterdir())


@pytest.fixture
def log(tmp_path):
    (tmp_path / "log.csv").write_text(LOG)
    return tmp_path / "log.csv"


def responses(result):
    return dict(zip(result.estimated_responses.request, result.estimated_responses.estimate, strict=True))


def tenants(result, *estimates):
    table = result.estimated_tenants
    return set(table.tenant[table.estimate.isin(estimates or ["recent", "possible"])].fillna("?"))


def simulate(seed, policy):
    """A pool served slot by slot. Long prompts read theirs unfilled. Gives log, restarts and who read whom."""
    rng = random.Random(seed)
    now = START
    free = deque(range(SLOTS))
    owners = {}
    live = []
    rows = []
    restarts = []
    reads = set()
    for number in range(600):
        now += rng.choice([0.3, 0.3, 5, 20_000])
        for entry in [each for each in live if each[0] <= now]:
            live.remove(entry)
            free.extend(entry[1])
        if not live and rng.random() < 0.03:
            restarts.append(pd.Timestamp(now - 0.1, unit="s", tz="UTC"))
            owners.clear()
        long = number < 500 and rng.random() < 0.02
        length = rng.choice([LIMIT, 2 * LIMIT]) if long else rng.randrange(1, rng.choice([20, 20, 20, 230]))
        if length > len(free):
            continue
        slots = [free.pop() if policy == "lifo" else free.popleft() for _ in range(length)]
        name = f"r{number}"
        tenant = f"t{number // 3}"
        ended = now + rng.uniform(0.1, 80_000 if long else 3)
        if long:
            reads |= {(name, owners[slot]) for slot in slots if slot in owners}
        else:
            owners |= dict.fromkeys(slots, tenant)
            # A transfer that lands late, in a long request that began before this one.
            reads |= {(each[2], tenant) for each in live if each[3] and rng.random() < 0.5}
        held = rng.choice([0, 0, 0, 500_000]) if policy == "cached" else 0
        live.append((ended + held, slots, name, long and not held))
        rows.append({"id": name, "tenant": tenant, "time": now, "ended": ended, "prompt_tokens": length})
    return pd.DataFrame(rows), restarts, reads


LOGGED = {
    "whole": lambda rows: rows,
    "at its start only": lambda rows: rows.drop(columns="ended"),
    "at its end only": lambda rows: rows.assign(time=rows.ended).drop(columns="ended"),
    "by the day": lambda rows: rows.assign(time=rows.time // 86400 * 86400, ended=rows.ended // 86400 * 86400),
    "shuffled, with holes": lambda rows: rows.sample(frac=1, random_state=0).assign(
        time=rows.time.where(rows.index % 7 > 0),
        ended=rows.ended.where(rows.index % 5 > 0),
        prompt_tokens=rows.prompt_tokens.where(rows.index % 40 > 0),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("logged", LOGGED)
@pytest.mark.parametrize("policy", ["lifo", "fifo", "cached"])
@pytest.mark.parametrize("seed", [0, 1])
def test_estimates_leave_out_no_true_victim(tmp_path, incident, seed, policy, logged):
    rows, restarts, reads = simulate(seed, policy)
    LOGGED[logged](rows).to_csv(tmp_path / "log.csv", index=False)
    result = scope(tmp_path / "log.csv", incident, restarts=restarts)
    readers, victims = map(set, zip(*reads, strict=True))
    assert readers <= set(responses(result))
    assert victims <= tenants(result)
    # Listing everyone would pass too.
    assert len(responses(result)) < len(rows) / 10
    assert tenants(result, "out of reach") or logged == "shuffled, with holes"


def test_a_pool_that_has_turned_over_many_times_still_holds_victims(tmp_path):
    rows, restarts, reads = simulate(0, "lifo")
    rows.to_csv(tmp_path / "log.csv", index=False)
    result = scope(tmp_path / "log.csv", where=f"prompt_tokens >= {LIMIT}", restarts=restarts, pool_size=2 * LIMIT)
    victims = {victim for _, victim in reads}
    assert victims & tenants(result, "possible")
    assert victims <= tenants(result)


def test_what_the_capture_proves_is_kept_apart(log, incident):
    result = scope(log, incident)
    assert responses(result) == {"r5": "likely", "r6": "possible"}
    assert tenants(result, "out of reach") == {"after", "beta"}
    data = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert [(each["reader"], each["writer_tenant"]) for each in data["proved"]] == [
        ("beta-1", "acme"),
        ("beta-1", "beta"),
    ]
    assert data["estimated"]["responses"][0] == {
        "estimate": "likely",
        "row": 5,
        "gateway_id": "g5",
        "request": "r5",
        "tenant": "long",
        "time": pd.Timestamp("2026-12-20T10:00:01Z").timestamp(),
        "prompt_tokens": 900,
    }
    proved, estimated = repr(result).split("ESTIMATED")
    assert ("beta-1" in proved, "beta-1" in estimated, "r5" in proved, "r5" in estimated) == (True, False, False, True)


def test_a_proved_id_at_another_time_is_an_estimate(log, incident):
    log.write_text(LOG.replace("r5", "beta-1"))
    assert scope(log, incident).estimated_responses.row.tolist() == [5, 6]


def test_a_condition_that_misses_what_is_proved_is_told(log, incident):
    result = scope(log, incident, where="prompt_tokens > 256")
    assert "misses 1 response that the capture proves" in repr(result)
    assert "edge" in tenants(result)


def test_a_capture_without_a_trigger_rules_nobody_out(log):
    result = scope(log, kvforensics.open(ROOT / "captures/demo-leak"))
    assert result.estimated_responses.estimate.tolist() == ["possible"] * 8


@pytest.mark.slow
def test_without_a_capture(log):
    where = "prompt_tokens > 256"
    assert tenants(scope(log, where=where)) == {"early", "filler", "?", "elsewhere"}
    assert tenants(scope(log, where=where, only="model == 'glm'")) == {"early", "filler", "?"}
    assert tenants(scope(log, where=where, restarts=["2026-12-11 12:00"])) == {"elsewhere"}
    assert tenants(scope(log, where=where, restarts="2026-12-11 12:00", time_zone="Asia/Tokyo")) == {"?", "elsewhere"}
    assert tenants(scope(log, where=where, pool_size=100), "possible") == {"early"}
    assert scope(log, where=where).proved.empty
    assert tenants(scope(log, where="false")) == set()


def test_a_prompt_logged_as_zero_is_of_unknown_length(log):
    log.write_text(LOG.replace(",900,", ",0,"))
    assert responses(scope(log, where="prompt_tokens > 256")) == {"r5": "possible"}


def test_a_log_without_times_bounds_nothing(log):
    log.write_text("tenant,prompt_tokens\na,900\nb,1\n")
    assert tenants(scope(log, where="prompt_tokens > 256", restarts=["2026-12-11 00:00"], pool_size=9)) == {"b"}


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (LOG, {"where": None}, "without a capture there is no trigger.*--where"),
        (LOG, {"only": "model == 'GLM'"}, "no row of the log meets"),
        (LOG, {"restarts": ["12:00"]}, "cannot tell what time '12:00' is"),
        (LOG, {"restarts": ["2026-12-11"]}, "time of day"),
        (LOG, {"pool_size": 0}, "a number of slots"),
        (LOG, {"time_zone": "Mars"}, "no time zone"),
        (LOG.splitlines()[0], {}, "no rows"),
        ("id,prompt_tokens\n1,2", {}, "--column tenant=HEADER"),
        ("tenant,time\na,01/09/2026", {}, "--date-order"),
    ],
    ids=range(9),
)
def test_bad_input(log, content, options, message):
    log.write_text(content)
    with pytest.raises(BadInput, match=message):
        scope(log, **{"where": "true"} | options)
