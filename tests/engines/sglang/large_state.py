"""A recurrent model whose state is over 4 MiB, as a full-size model's is. Run by `servers.isolated`."""

import json

from tests.engines.sglang.scenarios import prompt
from tests.engines.sglang.servers import Server, generation, serving
from tests.engines.sglang.set_ups import FEATURES

# In each of two layers, 36 heads of 128 by 128 in float32.
SIZES = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
SIZES |= {"linear_num_key_heads": 36, "linear_num_value_heads": 36}
ANSWER = 4


def two_requests(folder, release):
    """The second starts from the state that the first has left."""
    plants, flags = FEATURES["recurrent"]
    flags = [*flags.split(), "--load-format", "dummy", "--json-model-override-args", json.dumps(SIZES)]
    plants = plants | {"uncleared_state": {}}
    server = Server(folder, "server", release, 400, *flags, "--skip-server-warmup", model="recurrent", plants=plants)
    with serving(server):
        return [server.post("/generate", generation(name, prompt(name, 6), ANSWER)) for name in ("a-fault", "b-fault")]
