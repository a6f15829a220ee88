site_name: vtssl
strict: true
use_directory_urls: false  # So that the site also opens from the disk.
hooks: [docs/site_hooks.py]
extra_css: [docs/site.css]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, vtssl]

theme:
  name: material
  font: false  # The site loads nothing from another host.
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

markdown_extensions:
  - pymdownx.escapeall
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

# Paths start from the repository's root, as docs/site_hooks.py explains.
nav:
  - Home: README.md
  - Guides:
      - Your data: docs/your-data.md
      - A catalogue: docs/catalogue.md
      - docs/audit.md
      - Adapting: docs/adapting.md
      - docs/time.md
      - docs/classes.md
      - docs/models.md
      - docs/comparing.md
      - docs/using.md
      - docs/captioning.md
      - docs/export.md
      - Serving: docs/serving.md
      - docs/updating.md
      - docs/python.md
      - Your own code: docs/own-code.md
      - Images without captions: docs/views.md
      - docs/one-tower.md
      - docs/sweeps.md
      - Scaling: docs/scaling.md
      - Hardware: docs/hardware.md
  - Reference:
      - docs/settings.md
      - docs/data.md
      - docs/runs.md
      - docs/api.md
      - docs/architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
  - Method:
      - docs/method.md
      - docs/information.md
      - docs/speed.md
      - docs/results.md
