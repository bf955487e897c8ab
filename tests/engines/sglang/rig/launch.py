"""`sglang.launch_server`, with what RIG_PLANTS lists. Each process that SGLang spawns runs this file's top level."""

import importlib
import json
import os
import runpy

for name, arguments in json.loads(os.environ["RIG_PLANTS"]).items():
    module, _, function = name.rpartition(".")
    getattr(importlib.import_module(module or "plants"), function)(**arguments)

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
