site_name: capsroute
site_dir: build/site
use_directory_urls: false  # so that the site can be read from the disk
theme:
  name: readthedocs
  highlightjs: false  # It would be fetched from the network.
hooks:
  - scripts/mkdocs_links.py
validation:
  anchors: warn
nav:
  - Home: index.md
  - Routing:
      - capsroute/operator.md
      - capsroute/agreement.md
      - capsroute/integration.md
      - capsroute/backends.md
      - capsroute/gpu.md
      - capsroute/performance.md
      - capsroute/kernels.md
      - capsroute/code.md
      - Python reference: capsroute/reference.md
  - Translation:
      - mmt/tutorial.md
      - mmt/translation.md
      - mmt/features.md
      - mmt/training.md
      - mmt/models.md
      - mmt/pretrained.md
      - mmt/analysis.md
      - mmt/results.md
      - mmt/performance.md
      - mmt/python.md
      - mmt/modules.md
      - mmt/plugins.md
      - mmt/formats.md
      - mmt/code.md
      - Command reference: mmt/commands.md
      - Python reference: mmt/reference.md
  - Changelog: CHANGELOG.md
