"""The in-process engine, on llama-cpp-python's low-level bindings."""
