"""The kinds of hazard: conditions that can lead to a wrong read, and do not change the verdict."""

HAZARDS = {
    "dangling-pointer": "a request read slots that it did not hold; their KV happened to be right",
    "unfilled-page": "a request read slots not written since it was allocated them; their KV happened to be right",
    "double-release": "slots were released or freed by someone who did not hold them",
    "double-allocation": "slots were allocated while a request still held them, or twice at once",
    "release-during-transfer": "slots were released while a transfer was open on them",
    "short-transfer": "a sender reported success after sending less than the receiver had reserved",
    "cross-tenant-hit": "a request reused another tenant's KV for identical text, which timing can give away",
    "cross-salt-hit": "a request reused KV for identical text that was computed under another salt",
    "nan-in-masked-tail": "NaN lies in the unused end of a page that attention loads",
    "pool-smaller-than-context": "the pool cannot hold a request as long as the model allows",
    "discarded-read": "a step read wrong KV, but its output was discarded",
    "unseen-write": "bytes changed with no write on record",
    "kv-kept-across-weight-update": "the weights changed while the cache was kept",
    "request-id-in-use": "a request arrived under the id of one still in flight",
    "shared-gpu": "a process that is not the engine's used the GPU that holds a pool",
    "uncorrected-ecc": "the GPU that holds a pool counted a memory error that it could not correct",
}

# What the report advises.
HAZARD_REMEDIES = {
    "pool-smaller-than-context": "Set the context length below the smallest pool, or refuse longer prompts at the "
    "gateway, so that no request has to be rejected deep in the engine.",
    "short-transfer": "Make the receiver check the length of a transfer. With the receiver's capture, the analysis "
    "shows what was read.",
    "release-during-transfer": "Hold pages until their transfer has ended.",
    "cross-tenant-hit": "Give each tenant a cache salt of its own, set by the gateway.",
    "cross-salt-hit": "Check that the salt reaches the key of every cache, external ones too.",
    "kv-kept-across-weight-update": "Flush the cache when the weights change, unless keeping it is intended.",
    "request-id-in-use": "Let the gateway, not the client, choose the id that the engine gets.",
    "shared-gpu": "Find the other process with nvidia-smi on the host, and give the engine a GPU or a MIG instance of "
    "its own.",
    "uncorrected-ecc": "Drain the node, look for Xid messages in the kernel's log, and reset or replace the GPU before "
    "it serves again.",
}
