"""The engine that talks to a llama-server."""
