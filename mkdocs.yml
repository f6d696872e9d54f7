site_name: onnx-mem
site_dir: build-web/site/manual
use_directory_urls: false
exclude_docs: generate.py
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false # so that the site asks no other server for anything
  features: [navigation.sections, content.code.copy]
markdown_extensions: [pymdownx.superfences, toc]
nav:
  - Start:
      - index.md
      - start/install.md
      - start/first-answer.md
  - Guides:
      - guides/script.md
      - guides/onnx-file.md
      - guides/pytorch-model.md
      - guides/pretrained.md
      - guides/keras.md
      - guides/fit.md
      - guides/ci.md
      - guides/out-of-memory.md
  - Concepts:
      - concepts/counted.md
      - concepts/verdicts.md
      - concepts/accuracy.md
  - Reference:
      - reference/commands.md
      - reference/catalogue.md
      - reference/python-api.md
      - reference/output.md
      - reference/config.md
      - reference/sizes.md
      - reference/devices.md
      - reference/run.md
      - reference/training.md
      - reference/inference.md
      - reference/pretrained.md
      - reference/keras.md
      - reference/time.md
      - reference/python.md
      - reference/web.md
      - reference/hints.md
      - reference/recordings.md
  - Contributing:
      - contributing/architecture.md
      - contributing/retargeting.md
      - contributing/constants.md
      - contributing/validation.md
      - contributing/benchmarks.md
