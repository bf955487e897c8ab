"""`--guard`, in the engine: output leaves only once the collector has checked the steps that made it."""
