site_name: fdecode
theme: readthedocs
strict: true
exclude_docs: |
  *.py
  __pycache__/

nav:
  - index.md
  - Guides:
      - guides/sampler.md
      - guides/tree.md
      - guides/rl.md
      - guides/agent.md
      - guides/fast.md
      - guides/slow.md
      - recipes.md
  - Reference:
      - state.md
      - show.md
      - text.md
      - saving.md
      - laws.md
      - processors.md
      - grammars.md
      - searches.md
      - chat.md
      - models.md
      - census.md
      - training.md
      - transforms.md
      - optimize.md
      - assisted.md
      - engine.md
      - gpu.md
      - parallel.md
      - performance.md
      - generate.md
      - cli.md
      - batch.md
      - api.md
      - architecture.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.snippets:
      check_paths: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/fence_doctests.py]
            heading_level: 2
            separate_signature: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
