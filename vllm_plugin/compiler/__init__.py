"""The compiler: from a model's trace to an executable for each compile range."""
