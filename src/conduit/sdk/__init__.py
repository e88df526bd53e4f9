"""The Python SDK: `Agent`, `AsyncAgent`, and the runtime that serves their handlers."""
