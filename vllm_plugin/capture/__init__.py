"""Device-independent graph capture and replay."""
