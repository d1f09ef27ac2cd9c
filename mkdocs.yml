site_name: lightning-seeds
site_dir: build/site
strict: true
use_directory_urls: false  # so that the site also opens from the disk
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

extra_css: [wide.css]

markdown_extensions:
  - tables
  - pymdownx.superfences
  - pymdownx.highlight
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            members_order: source
            docstring_section_style: list
            filters: ["!^_"]

nav:
  - README: index.md
  - Start:
      - Tutorial: tutorial.md
      - What changes: what-changes.md
      - Recipes: recipes.md
      - Troubleshooting: troubleshooting.md
  - Guides:
      - Long jobs: long-jobs.md
      - Resume: resume.md
      - Any number of devices: devices.md
      - Seeding: seeding.md
      - Ablations: ablations.md
      - Iterable datasets: iterables.md
      - Libraries: libraries.md
      - Plain PyTorch and Fabric: plain-loops.md
  - Tools:
      - Which tool to use: tools.md
      - Verify: verify.md
      - Audit: audit.md
      - Trace and diff: trace.md
      - Replay: replay.md
  - Reference:
      - API: api.md
      - Speed: speed.md
      - Changelog: CHANGELOG.md
  - For maintainers:
      - Development: development.md
      - Architecture: architecture.md
      - Stream format: stream-format.md
      - Seeding: internals/seeding.md
      - Resume: internals/resume.md
      - Devices: internals/devices.md
      - Iterable datasets: internals/iterables.md
      - Checks: internals/checks.md
      - Tools: internals/tools.md
