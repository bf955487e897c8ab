"""Run by `doctor` in an engine's Python. Prints its engine's version and, if it cannot be hooked, why."""

import importlib
import importlib.metadata
import importlib.util
import json
import sys
from pathlib import Path

# Transformers is last, as the others install it too but do not serve with it.
_ENGINES = {
    "sglang": "sglang.srt.managers.scheduler",
    "vllm": "vllm.v1.core.sched.scheduler",
    "transformers": "transformers.generation.continuous_batching",
}


def examine(engine: str) -> dict[str, str | None]:
    try:
        module = importlib.import_module(_ENGINES[engine])
        refusal = importlib.import_module(f"kvforensics.engines.{engine}.hooks").refusal(module)
    except Exception as error:
        refusal = f"it cannot be imported here ({type(error).__name__}: {error})"
    try:
        return {"version": importlib.metadata.version(engine), "refusal": refusal}
    except importlib.metadata.PackageNotFoundError:
        return {"version": None, "refusal": refusal}


def _is_installed(engine: str) -> bool:
    """A mere folder of that name, such as a checkout under the working directory, has no origin."""
    spec = importlib.util.find_spec(engine)
    return spec is not None and (spec.origin is not None or any(importlib.metadata.distributions(name=engine)))


def main() -> None:
    # Makes our subpackages importable without putting our dependencies on this Python's path.
    spec = importlib.util.spec_from_file_location("kvforensics", Path(__file__).parent.parent / "__init__.py")
    assert spec is not None
    sys.modules["kvforensics"] = importlib.util.module_from_spec(spec)
    preferred_first = sorted(_ENGINES, key=lambda name: name != sys.argv[-1])
    engine = next((name for name in preferred_first if _is_installed(name)), None)
    print("\nkvforensics " + json.dumps({"engine": engine, **(examine(engine) if engine else {})}))


if __name__ == "__main__":
    main()
