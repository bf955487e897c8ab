"""A fault in Gemma 4's assistant, whose layers attend to the target's KV and have none of their own."""

from vllm.forward_context import get_forward_context

from vllm_rig.account import around, client, note
from vllm_rig.worker import RigWorker


def assistant_writes(writer):
    """While it drafts after the writer's prompt, its full-attention layer stores its queries as the prompt's KV."""
    pending = [writer]

    def store(layer, inputs):
        slots = get_forward_context().slot_mapping[layer.layer_name]
        queries = inputs[0].view(len(slots), layer.num_heads, -1)
        layer.impl.do_kv_cache_update(layer, queries, queries, layer.kv_cache, slots)
        note("assistant wrote", tokens=len(slots), into=layer.kv_sharing_target_layer_name)
        handles.pop().remove()

    handles = []

    @around(RigWorker, "execute_model")
    def execute_model(original, self, output):
        if pending and [client(each.req_id) for each in output.scheduled_new_reqs] == pending:
            pending.pop()
            layer = self.model_runner.speculator.model.model.layers[-1].self_attn.attn
            handles.append(layer.register_forward_pre_hook(store))
        return original(self, output)
