"""`--guard` on vLLM: holds `EngineCoreOutputs` where they leave the engine core, and ends the requests that failed."""
