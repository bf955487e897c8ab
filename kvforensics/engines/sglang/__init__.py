"""SGLang: the 0.5 line from 0.5.19, and 1.0. Start at `hooks`, which lead to the scheduler's `session`."""
