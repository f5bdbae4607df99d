site_name: mtl_ppl
site_description: Bayesian multi-task learning on NumPyro and JAX
site_dir: build/manual
use_directory_urls: false  # so that the pages can be opened without a server

# The hook gives the website the repository's layout, so these paths start at its root.
nav:
  - Home: README.md
  - Tutorials:
      - docs/tutorial-longitudinal.md
      - docs/tutorial-ratings.md
      - docs/tutorial-own-prior.md
      - docs/concepts.md
      - docs/lme4.md
      - Notebooks:
          - notebooks/zoo.ipynb
          - notebooks/choosing.ipynb
          - notebooks/full_bayes.ipynb
          - notebooks/own_prior.ipynb
          - notebooks/gallery.ipynb
          - notebooks/purchases.ipynb
          - notebooks/feature_selection.ipynb
          - notebooks/documents.ipynb
  - How-to:
      - Prepare the data:
          - docs/data.md
          - docs/groups.md
          - docs/weights.md
      - Build a model:
          - docs/choosing.md
          - docs/custom-priors.md
          - docs/gallery.md
      - Use a fit:
          - docs/fits.md
          - docs/findings.md
          - docs/recipes.md
          - docs/plots.md
          - docs/comparing.md
          - docs/undetermined.md
      - Other kinds of data:
          - docs/choices.md
          - docs/processes.md
          - docs/wide.md
          - docs/selection.md
          - docs/unsupervised.md
      - Run in production:
          - docs/files.md
          - docs/serving.md
          - docs/scale.md
          - docs/sklearn.md
  - Reference:
      - Classes and functions: docs/reference.md
      - docs/formulas.md
      - docs/zoo.md
      - docs/likelihoods.md
      - docs/models.md
      - CHANGELOG.md
  - Methods:
      - docs/engines.md
      - docs/uncertainty.md
      - docs/covariance.md
      - docs/studies.md
      - docs/results.md
      - docs/speed.md
      - docs/thesis.md
      - docs/architecture.md

# Each of these warnings fails `make docs`.
validation:
  omitted_files: warn
  not_found: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - search.highlight
    - toc.follow

extra_css:
  - docs/website/style.css

hooks:
  - docs/website/hook.py

watch:
  - README.md
  - CHANGELOG.md
  - mtl_ppl
  - notebooks

markdown_extensions:
  - pymdownx.arithmatex:
      generic: true
      tex_inline_wrap: ["", ""]
      tex_block_wrap: ["", ""]
      inline_syntax: [dollar]
      block_syntax: [dollar]
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors that GitHub gives to headings.
      slugify: !!python/object/apply:pymdownx.slugs.slugify
        kwds:
          case: lower

plugins:
  - search:
      # Split at dots and underscores too, so that "evidence" finds `Fit.log_evidence`.
      separator: '[\s\-_.,:=()\[\]"/]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/website/public_api.py]
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_root_toc_entry: false
            show_source: false
            show_symbol_type_heading: true
