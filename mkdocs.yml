# `mkdocs build --strict` writes the site to build/site. It needs no network, to build or to read.
# Its search works when it is served, as by `mkdocs serve`.
site_name: pysbm
site_dir: build/site
use_directory_urls: false
hooks: [docs/site.py]
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2
extra_css: [docs/site.css]
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight: {noclasses: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            heading_level: 3
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
not_in_nav: |
  /models/*/
  /data/
  /pysbm/
nav:
  - README.md
  - Start:
      - docs/studies.md
      - Tutorials: tutorials/README.md
      - docs/choosing.md
      - docs/warming.md
      - docs/examples.md
      - docs/more-examples.md
      - docs/soilr.md
  - Data:
      - docs/tables.md
      - docs/units.md
      - docs/vocabulary.md
      - docs/observations.md
      - docs/profiles.md
  - Models:
      - Gallery: models/README.md
      - docs/models.md
      - docs/classic.md
      - docs/radiocarbon.md
      - docs/wetland.md
      - docs/forest.md
      - docs/profile-models.md
      - docs/outside.md
      - docs/solvers.md
  - Fitting:
      - docs/calibration.md
      - docs/error-models.md
      - docs/hierarchy.md
      - docs/fitting.md
      - docs/methods.md
      - docs/prediction.md
  - Judging:
      - docs/comparison.md
      - docs/cross-validation.md
      - docs/evidence.md
      - docs/mismatch.md
      - docs/identifiability.md
      - docs/sensitivity.md
      - docs/years.md
      - docs/benchmarking.md
  - Maps:
      - docs/mapping.md
      - docs/mapping-methods.md
  - Reference:
      - docs/api.md
      - docs/clusters.md
      - docs/faults.md
      - docs/performance.md
      - CHANGELOG.md
