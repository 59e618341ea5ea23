"""The compile cache: stored traces, the guards that validate them, and generated code."""
