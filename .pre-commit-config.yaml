# The checks of `make lint`, with the tools that `make install` puts in .venv. To use them: .venv/bin/pre-commit install
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, markdown]
      # These two look at the whole package, since a change to one module can break another.
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: \.py$|^pyproject\.toml$
        pass_filenames: false
      - id: lint-imports
        name: lint-imports
        entry: .venv/bin/lint-imports
        language: system
        files: \.py$|^pyproject\.toml$
        pass_filenames: false
