"""State as dicts and as files. docs/checkpoints.md has the formats."""
