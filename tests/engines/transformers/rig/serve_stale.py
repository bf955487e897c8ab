"""The `transformers` command. The second and third requests read the first one's first page."""

import sys

from transformers.generation.continuous_batching.cache_allocators import FullAttentionCacheAllocator as Allocator

first_pages = {}  # by request, in order of arrival
write_indices = Allocator.get_write_indices
read_indices = Allocator.get_read_indices


def writing(self, request_id, *args):
    if request_id.isdigit():  # not the warm-up
        first_pages.setdefault(request_id, self.block_table[request_id][0])
    return write_indices(self, request_id, *args)


def reading(self, request_id, *args):
    own = self.block_table[request_id]
    if request_id in list(first_pages)[1:3]:
        self.block_table[request_id] = [next(iter(first_pages.values())), *own[1:]]
    try:
        return read_indices(self, request_id, *args)
    finally:
        self.block_table[request_id] = own


Allocator.get_write_indices = writing
Allocator.get_read_indices = reading

if __name__ == "__main__":
    from transformers.cli.transformers import main

    sys.exit(main())
