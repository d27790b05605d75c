# The hook calls make, so that it uses the same pinned tools as CI.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff and mypy
        entry: make lint
        language: system
        types_or: [python, toml]
        pass_filenames: false
