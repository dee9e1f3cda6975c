"""Messages, histories and their formats. Nothing here imports a framework or an engine."""
