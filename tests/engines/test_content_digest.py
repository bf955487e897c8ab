"""Digests of what a client sends, in the forms that vLLM's parser gives. No engine is needed."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from kvforensics.engines.content_digest import UnknownContent, digest

FRAMES = np.arange(2 * 4 * 6 * 3, dtype=np.uint8).reshape(2, 4, 6, 3)


def test_items_that_differ_in_content_shape_or_timing_differ():
    recoloured = [Image.new("P", (2, 2)), Image.new("P", (2, 2))]
    recoloured[1].putpalette([255, 0, 0])
    items = [
        FRAMES,
        FRAMES[::-1],
        FRAMES.reshape(2, 6, 4, 3),
        (FRAMES, {"fps": 1.0}),
        (FRAMES, {"fps": 2.0}),
        Image.new("RGB", (2, 3)),
        Image.new("RGB", (3, 2)),
        *recoloured,
        torch.zeros(2, 2, dtype=torch.bfloat16),
        torch.zeros(2, 2, dtype=torch.float16),
        {"image_embeds": torch.zeros(2), "image_grid_thw": torch.tensor([1, 1, 2])},
        {"image_embeds": torch.zeros(2), "image_grid_thw": torch.tensor([1, 2, 1])},
    ]
    assert len(set(map(digest, items))) == len(items)


def test_one_video_is_the_same_in_any_file_or_memory_order():
    decoded = SimpleNamespace(media=np.asfortranarray(FRAMES), original_bytes=b"a container")
    assert digest((decoded, {"fps": 1.0, "duration": 2})) == digest((FRAMES, {"duration": 2, "fps": 1.0}))


@pytest.mark.parametrize("item", [object(), [np.array([object()])]])
def test_what_cannot_be_read_gets_no_digest(item):
    with pytest.raises(UnknownContent):
        digest(item)
