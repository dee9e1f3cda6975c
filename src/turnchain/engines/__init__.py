"""The engines that run a prompt: in this process, or on a llama-server."""
