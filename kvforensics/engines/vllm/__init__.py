"""vLLM 0.29.0 and 0.35.0. Start at `hooks`.

The scheduler keeps a `journal` of requests and blocks, which reaches each worker on the SchedulerOutput. There a
`follower` opens a `session`, which records the journal and the model runner's `steps` as one stream.
"""
