# The hooks use the tools in .venv, so that their versions are those of `make lint`.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: unsupported
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: unsupported
        types: [python]
      - id: import-layers
        name: import layers
        entry: .venv/bin/lint-imports --no-cache
        language: unsupported
        types: [python]
        pass_filenames: false
