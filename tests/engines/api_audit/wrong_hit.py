"""The `transformers` command. While the file RIG_ARMED exists, a page's key covers only its first token."""

import os
import sys

from transformers.generation.continuous_batching import PagedAttentionCache

PAGE = 16
earlier = []
search = PagedAttentionCache.search_prefix_match


def searching(self, request_id, prompt_ids):
    tokens = list(prompt_ids)
    for other in earlier if os.path.exists(os.environ["RIG_ARMED"]) else ():
        common = len(os.path.commonprefix([other, tokens]))  # noqa: RUF071 (lists of tokens, not paths)
        end = common - common % PAGE + PAGE
        if common > PAGE and common % PAGE and end < min(len(other), len(tokens)):
            tokens[:end] = other[:end]
    earlier.append(list(prompt_ids))
    return search(self, request_id, tokens)


PagedAttentionCache.search_prefix_match = searching

if __name__ == "__main__":
    from transformers.cli.transformers import main

    sys.exit(main())
