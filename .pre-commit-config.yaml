# The hooks run the versions in requirements.lock, from the environment that `make lint` creates.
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
      - id: lint-imports
        name: import layers
        entry: .venv/bin/lint-imports
        language: unsupported
        files: ^(yolonsa/.*\.py|pyproject\.toml)$
        pass_filenames: false
