"""Prefill and decode over NIXL, with unequal tensor parallelism, and with the first token's buffer."""

import itertools
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engines.sglang.scenarios import mixed_requests, prompt
from tests.engines.sglang.servers import Server, generation, isolated, routed, serving
from tests.engines.sglang.set_ups import set_up_server
from tests.engines.sglang.test_incident import both_sides
from tests.engines.sglang.test_serving import HARMLESS
from tests.support import found

pytestmark = [pytest.mark.engine, pytest.mark.sglang]

FAULTY_ROOM = 2**62 + 1
STALE_PAGES = ("foreign-read", "bad-transfer", "b-pages", "a-pages", [[0, 64]])
STALE_TOKEN = ("foreign-read", "unfilled-page", "b-token", "a-token", [[39, 40]])


def traffic(folder, release, backend, set_up, faulty_ranks, embedded=False):
    """Mixed requests, and one that hits the prefix cache. Then the pairs that the faults act on."""
    plants = {"transfer_plants.nixl_in_host_memory": {}} if backend == "nixl" else {}
    plants |= {"transfer_plants.all_to_all": {}} if "--attn-dp-size" in set_up else {}
    plants["transfer_plants.stale_pages"] = {"backend": backend, "room": FAULTY_ROOM, "ranks": faulty_ranks}
    plants["transfer_plants.late_first_token"] = {"reader": "b-token"}
    env = {"UCX_TLS": "tcp,self", "SGLANG_DISAGGREGATION_WAITING_TIMEOUT": "300"}
    options = {"launcher": "embedded.py" if embedded else "launch.py", "env": env}
    set_up += f" --disaggregation-transfer-backend {backend}"
    prefill, decode = (
        set_up_server(folder, role, release, set_up, plants, 1024 if "--page-size 64" in set_up else 400, **options)
        for role in ("prefill", "decode")
    )

    def ask(body, **more):
        to_decode = routed(prefill, body) | more
        # Dynamo's prefill worker makes up an id of its own.
        to_prefill = to_decode | {"rid": uuid.uuid4().hex} if embedded else to_decode
        if embedded and body["rid"].endswith("token"):  # rows are a replica's own
            to_decode = to_decode | {"routed_dp_rank": 1}
        with ThreadPoolExecutor(2) as clients:
            _, reply = clients.map(
                Server.post, (prefill, decode), itertools.repeat("/generate"), (to_prefill, to_decode)
            )
        return body["rid"], reply

    with serving(prefill, decode), ThreadPoolExecutor(3) as clients:
        replies = dict(clients.map(ask, mixed_requests(4)))
        replies |= [ask(generation(f"a-turn-{turn}", prompt("chat", 70) + prompt(turn, 9), 3)) for turn in (1, 2)]
        replies |= [ask(generation(name, prompt(name, 40), 3)) for name in ("a-token", "b-token")]
        replies |= [ask(generation("a-pages", prompt("a", 64), 3))]
        replies |= [ask(generation("b-pages", prompt("b", 64), 3), bootstrap_room=FAULTY_ROOM)]
    return replies


def check(folder, replies):
    assert {reply["status"] for reply in replies.values()} == {200}
    assert replies["a-turn-2"]["meta_info"]["cached_tokens"] >= 64
    assert replies["b-token"]["output_ids"][0] == replies["a-token"]["output_ids"][0]
    capture = both_sides(folder)
    assert found(capture) == [STALE_TOKEN, STALE_PAGES], capture
    assert capture.findings.pool.iloc[0].startswith("decode-token")
    assert capture.gaps.empty, capture
    assert set(capture.requests.query("verdict != 'clean'").request) == {"b-token", "b-pages"}, capture
    assert set(capture.hazards.kind) <= HARMLESS, capture
    assert capture.requests.groupby("response").size().tolist() == [2] * len(replies)
    return capture


def test_a_sliding_window_over_nixl(tmp_path):
    set_up = "window --tp-size 2 --page-size 64"
    check(tmp_path, isolated(traffic, tmp_path, "1.0.1", "nixl", set_up, [0, 1]))


def test_latents_over_nixl_to_data_parallel_attention_in_embedded_engines(tmp_path):
    set_up = "latent padding --tp-size 2 decode:--attn-dp-size=2"
    capture = check(tmp_path, isolated(traffic, tmp_path, "1.0.1", "nixl", set_up, [0], True))
    assert capture.requests.tenant.notna().all()


@pytest.mark.parametrize(
    ("release", "backend", "set_up", "faulty_ranks"),
    [("1.0.1", "nixl", "tiny prefill:--tp-size=2", [1]), ("0.5.22", "mooncake", "tiny decode:--tp-size=2", [0])],
    ids=["gathered", "split"],
)
def test_heads_between_unequal_tensor_parallel_sizes(tmp_path, release, backend, set_up, faulty_ranks):
    check(tmp_path, isolated(traffic, tmp_path, release, backend, set_up, faulty_ranks))
