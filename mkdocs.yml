site_name: sgdjax
site_dir: build/manual
strict: true
exclude_docs: images/draw.py

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - index.md
  - Running: [data.md, problems.md, methods.md, studies.md, saving.md]
  - Choosing a method: [comparing.md, optax-and-equinox.md, command-line.md]
  - Theory: [theorems.md, band.md, exact.md, checks.md]
  - Learning: [learning.md, bottou.md]
  - Machines: [speed.md, devices.md, limits.md]
  - reference.md
  - contributing.md

validation:
  anchors: warn
  omitted_files: warn

markdown_extensions:
  # So that the stars of f* and x* are not read as emphasis.
  - pymdownx.betterem:
      smart_enable: all
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            # One entry may describe several arguments.
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
