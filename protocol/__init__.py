"""What the frontend and the worker share. `docs/protocol.md` describes the wire."""

RELEASE = "0.1.0"
