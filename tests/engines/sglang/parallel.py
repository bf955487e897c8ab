"""Servers whose ranks share out layers or positions. `traffic` is run by `servers.isolated`."""

import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.engines.sglang.scenarios import mixed_requests
from tests.engines.sglang.servers import RIG, Server, generation, serving
from tests.engines.sglang.set_ups import FEATURES

_MODEL_MODULES = ("deepseek_v2", "glm4_moe", "llama", "llama4", "mllama4")


def start_nodes(folder, set_up, plants, count, pool):
    """`set_up` is a model, words from FEATURES, and then flags. Each node has a capture of its own."""
    words, _, flags = set_up.partition(" --")
    model = words.split()[0]
    features = [FEATURES[word] for word in words.split() if word in FEATURES]
    plants = {name: options for stand_ins, _ in features for name, options in stand_ins.items()} | plants
    plants["parallelism.forked"] = {}
    flags = " ".join([*(more for _, more in features), "--chunked-prefill-size 64 --skip-server-warmup", f"--{flags}"])
    if count > 1:
        flags += f" --nnodes {count} --dist-init-addr 127.0.0.1:30900"
    modules = (path.stem for path in (RIG / "releases/1.0.1/sglang/srt/models").glob("*"))
    env = {
        "SGLANG_DISABLED_MODEL_ARCHS": ",".join(name for name in modules if name not in _MODEL_MODULES),
        "SGLANG_CPU_OMP_THREADS_BIND": "0|1|0|1",
        "SGLANG_TEST_RETRACT": "1",
        "SGLANG_TEST_RETRACT_INTERVAL": "13",
        "SGLANG_SWA_EVICTION_INTERVAL": "4",
    }
    start = partial(Server, model=model, plants=plants, env=env)
    return [start(folder, f"node-{node}", "1.0.1", pool, *flags.split(), "--node-rank", node) for node in range(count)]


def traffic(folder, set_up, plants, last_batches, nodes, pool):
    """Mixed requests, some of them twice. Then each of `last_batches`, which has the prompts of one batch by id."""
    head, *followers = start_nodes(folder, set_up, plants, nodes, pool)
    requests = mixed_requests(10)
    for body in requests:
        body["sampling_params"]["max_new_tokens"] = 1 + body["sampling_params"]["max_new_tokens"] // 2
    requests += [body | {"rid": f"{body['rid']}-again"} for body in requests[:3]]
    with serving(head), ThreadPoolExecutor(5) as clients:
        replies = list(clients.map(partial(head.post, "/generate"), requests))
        for batch in last_batches:
            assert head.post("/generate", generation(list(batch), list(batch.values()), 5))["status"] == 200
    for follower in followers:
        follower.process.send_signal(signal.SIGINT)
        follower.process.wait(120)
    return {body["rid"]: reply for body, reply in zip(requests, replies, strict=True)}
