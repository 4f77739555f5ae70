"""The one place where a penalty meets an optimizer."""
