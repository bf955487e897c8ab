"""Short histories in the public vocabulary. Tests build on these."""


def pool(name="kv", slots=64, page=4, **more):
    return {"event": "pool", "pool": name, "slots": slots, "page": page, **more}


def arrive(request, tokens, tenant=None, **more):
    return {"event": "request", "request": request, "tokens": list(tokens), "tenant": tenant, **more}


def on(event, request, start, stop, pool="kv", **more):
    return {"event": event, "pool": pool, "request": request, "slots": [[start, stop]], **more}


def write(request, start, stop, at=0, **more):
    return on("write", request, start, stop, at=at, **more)


def read(request, start, stop, at=0, **more):
    return on("read", request, start, stop, at=at, **more)


def copy(request, origin, start, stop, from_pool="kv", **more):
    return on("copy", request, start, stop, from_pool=from_pool, from_slots=[[origin, origin + stop - start]], **more)


def fingerprint(start, values, **more):
    return on("fingerprint", None, start, start + len(values), values=list(values), **more)


def end(request, status="finished"):
    return {"event": "end", "request": request, "status": status}


def prefill(request, tokens, start, tenant=None, **more):
    stop = start + len(tokens)
    steps = on("alloc", request, start, stop, **more), write(request, start, stop, **more)
    return [arrive(request, tokens, tenant), *steps, read(request, start, stop, **more)]


A, B = [11, 12, 13, 14], [21, 22, 23, 24]
A_IS_LIVE = [pool(), *prefill("a", A, 0, "acme")]
A_HAS_LEFT = [*A_IS_LIVE, on("release", "a", 0, 4), end("a")]
B_ARRIVES = arrive("b", B, "beta")


def incident():
    """A transfer fills 1 of 39 slots on a decode node, whose other slots still hold the last owner's KV."""
    events = [
        pool("prefill", page=1),
        pool("decode", page=1),
        *prefill("a", range(100, 139), 16, "acme", pool="decode"),
        on("release", "a", 16, 55, "decode"),
        end("a"),
        arrive("b", range(200, 239), "beta"),
        on("alloc", "b", 16, 55, "decode"),
        on("alloc", "b", 0, 1, "prefill"),
        write("b", 0, 1, pool="prefill"),
        copy("b", 0, 16, 17, from_pool="prefill", pool="decode"),
        *[read("b", 16, 55, pool="decode")] * 12,
        on("release", "b", 16, 55, "decode"),
        end("b"),
    ]
    return [event | {"t": 1_700_000_000 + index / 8} for index, event in enumerate(events)]


HOSTILE = ['<script>alert("x")</script>', "=1+1", "$x^$", "a|b \x1b[2J\x1b]0;title\x07"]


def named(writer, reader, tenant="acme", pool_name="kv"):
    """A leak between requests with the given names."""
    stale = [arrive(reader, B, "beta"), read(reader, 0, 4, pool=pool_name)]
    return [pool(pool_name), *prefill(writer, A, 0, tenant, pool=pool_name), *stale, {"event": "gap", "why": writer}]


def crowd(readers, writers=1, slots=64, tenants=7):
    """Each reader has a stale pointer to one slot of some writer's."""
    events = [pool(slots=max(slots, 4 * writers))]
    places = [index * (events[0]["slots"] // writers) for index in range(writers)]
    for index, start in enumerate(places):
        events += prefill(f"w{index}", range(1000 + index, 1004 + index), start, f"owner-{index % tenants}")
    for index in range(readers):
        start = places[index % writers]
        events += [arrive(f"r{index}", B, f"guest-{index % tenants}"), read(f"r{index}", start, start + 1)]
    return [event | {"t": 1_700_000_000 + index / 8} for index, event in enumerate(events)]
