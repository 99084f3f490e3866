site_name: medisent
site_description: Medical-image segmentation that separates anatomy from style
theme: {name: mkdocs, highlightjs: false}  # which would be fetched from the network
use_directory_urls: false
exclude_docs: "*.py"
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
nav:
  - Home: index.md
  - Tutorials:
      - tutorials/first-model.md
      - tutorials/correct.md
      - tutorials/study.md
      - tutorials/own-loop.md
      - tutorials/edit-a-bundle.md
      - tutorials/own-network.md
      - tutorials/acdc.md
  - How-to guides:
      - how-to/cardiac.md
      - how-to/training.md
      - how-to/nnunet.md
      - how-to/compare.md
      - how-to/folds.md
      - how-to/errors.md
      - how-to/fine-tuning.md
      - how-to/own-parts.md
      - how-to/studies.md
      - how-to/generalisation.md
      - how-to/modalities.md
      - how-to/fusion.md
      - how-to/registration.md
      - how-to/pseudo-healthy.md
      - how-to/mixing.md
      - how-to/harmonisation.md
      - how-to/counterfactuals.md
      - how-to/classification.md
      - how-to/vector-codes.md
      - how-to/pipelines.md
      - how-to/scaling.md
      - how-to/federation.md
      - how-to/export.md
  - Concepts:
      - concepts/content-and-style.md
      - concepts/plan.md
      - concepts/sdnet.md
      - concepts/dgnet-vmfnet.md
      - concepts/dafnet.md
      - concepts/munit.md
      - concepts/registration.md
      - concepts/pseudo-healthy.md
      - concepts/harmonisation.md
      - concepts/causal-model.md
      - concepts/midnet.md
      - concepts/vae.md
  - Reference:
      - reference/commands.md
      - reference/api.md
      - reference/manifest.md
      - reference/files.md
      - reference/results-folder.md
      - reference/run-folder.md
      - reference/settings.md
      - reference/metrics.md
      - results.md
      - beside-nnunet.md
      - reference/speed.md
      - reference/data.md
      - development.md
