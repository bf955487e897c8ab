"""Serving a conformance script's rounds, between the turns of the engine's own loop."""

from transformers.generation import continuous_batching as engine


def _after(owner, method, note):
    original = getattr(owner, method)

    def noted(*args):
        result = original(*args)
        note(result, *args)
        return result

    setattr(owner, method, noted)


def keep_account():
    """What the engine does to which request, filled in as it runs."""
    aborted = []
    hits = {}
    chunked = []
    preempted = []

    def note_chunks(_, inputs):
        chunked.extend(each.state.request_id for each in inputs.requests_in_batch if not each.has_new_token)

    def note_victims(_, offloader, victims, tables):
        preempted.extend(each.request_id for each in victims)

    def note_cancelled(states, scheduler):
        aborted.extend(each.request_id for each in states)

    _after(engine.PagedAttentionCache, "search_prefix_match", lambda hit, _, name, tokens: hits.setdefault(name, hit))
    _after(engine.input_outputs.ContinuousBatchingIOs, "prepare_batch_update", note_chunks)
    _after(engine.offloading_manager.OffloadingManager, "_offload_to_cpu", note_victims)
    _after(engine.Scheduler, "clear_cancelled_requests", note_cancelled)
    return {"aborted": aborted, "hits": hits, "chunked": chunked, "preempted": preempted}


def _clients(manager, rounds, aborted):
    """Yields whenever the engine is to take a turn."""

    def outputs():
        return {each.request_id: each for each in manager.output_router.output_queue.queue}

    def generated(request):
        state = manager.batch_processor.scheduler.active_requests.get(request["name"])
        return len(state.generated_tokens) if state else 0

    def send(request):
        earlier = outputs().get(request["continues"])
        history = earlier.prompt_ids + earlier.generated_tokens if earlier else []
        manager.add_request(history + request["prompt"], request["name"], request["new"])

    for requests in rounds:
        unsent = list(requests)
        while {each["name"] for each in requests} - {*outputs(), *aborted}:
            for request in [each for each in unsent if generated(requests[0]) >= each["joins_after"]]:
                unsent.remove(request)
                send(request)
            for request in requests:
                if request["aborted_after"] is not None and generated(request) >= request["aborted_after"]:
                    manager.cancel_request(request["name"])
            yield
    manager.background_thread_status.request_stop(manager.background_thread_status.FLUSH_AND_STOP, 0)


def follow(manager, rounds, account, max_turns):
    clients = _clients(manager, rounds, account["aborted"])
    turns = iter(range(max_turns))
    loop_body = manager._generation_loop_body

    def turn(processor, bootstrapping):
        next(turns)
        next(clients, None)
        manager._wake_up_loop.set()
        return loop_body(processor, bootstrapping)

    manager._generation_loop_body = turn
