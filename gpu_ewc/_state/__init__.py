"""What the public classes keep, and every change to it."""
