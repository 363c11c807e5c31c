site_name: modegraft
strict: true
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }
validation:
  omitted_files: info
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Guides:
      - files.md
      - identify.md
      - neural-pde.md
      - torchdyn.md
      - entry-point.md
      - saving.md
  - Methods:
      - bottleneck.md
      - closed-loop.md
      - regularizer.md
  - Results:
      - closed-loop-results.md
      - bottleneck-results.md
      - regularizer-results.md
      - performance.md
  - Reference:
      - hosts.md
      - trainers.md
      - plugins.md
      - api.md
