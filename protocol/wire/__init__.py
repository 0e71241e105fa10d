"""What travels between the frontend and a worker. `docs/protocol.md` describes it."""
