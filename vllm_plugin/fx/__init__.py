"""Inspection of FX graphs, shared by the fusion passes and the compiler."""
