"""A wrapper passes on whatever keywords the engine gives, even those named like its own parameters."""

from types import SimpleNamespace

import pytest

from kvforensics.engines.common import wrap
from kvforensics.engines.sglang import backends
from kvforensics.engines.vllm import mm_front_end, request_labels

KEYWORDS = {"original": 1, "runner": 2, "core": 3, "processor": 4}


@pytest.mark.parametrize(
    ("wrapper", "arguments"),
    [
        (backends.capture_one_shape, {"size": 8}),
        (request_labels.preprocess_add_request, {"request": SimpleNamespace()}),
        (mm_front_end._process_inputs, {"request_id": "a", "prompt": "b"}),
    ],
)
def test_keywords_reach_the_engine(wrapper, arguments):
    class Engine:
        def method(self, *args, **kwargs):
            return args, kwargs

    wrap(Engine, "method", wrapper)
    assert Engine().method(**arguments, **KEYWORDS) == (tuple(arguments.values()), KEYWORDS)
