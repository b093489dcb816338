site_name: fdecode
theme: readthedocs
strict: true
exclude_docs: |
  *.py
  __pycache__/

nav:
  - index.md
  - tutorial.md
  - laws.md
  - generate.md
  - models.md
  - optimize.md
  - state.md
  - sharing.md
  - processors.md
  - chat.md
  - research.md
  - training.md
  - searches.md
  - assisted.md
  - extending.md
  - text.md
  - loops.md
  - engine.md
  - saving.md
  - transforms.md
  - gpu.md
  - cli.md
  - batch.md
  - recipes.md
  - api.md
  - performance.md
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
