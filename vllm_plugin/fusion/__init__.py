"""Graph fusion: the pattern language, the safety checks, the rules and the pass manager."""
