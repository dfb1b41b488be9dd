site_name: zoo_bridge
theme: readthedocs
use_directory_urls: false
validation:
  anchors: warn
  omitted_files: warn

nav:
  - Getting started:
      - index.md
      - installation.md
      - tutorial.md
      - concepts.md
  - How to:
      - how-to/pettingzoo.md
      - how-to/own-game.md
      - how-to/seeds.md
      - how-to/sweep.md
      - how-to/network-per-agent.md
      - how-to/partners.md
      - how-to/unequal-sides.md
      - how-to/warm-start.md
      - how-to/play.md
      - how-to/export.md
      - moving.md
  - Environments:
      - adapters.md
      - wrappers.md
      - suites.md
      - jaxmarl.md
      - pettingzoo.md
      - environments.md
      - custom-environments.md
      - resuming.md
      - ecosystem.md
      - jumanji-view.md
  - Training:
      - cli.md
      - fused.md
      - selfplay.md
      - opponents.md
      - matchmaking.md
      - league.md
      - reports.md
      - ray.md
      - formats.md
  - Results:
      - performance.md
      - learning.md
  - architecture.md
  - reference.md

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            filters: ["!^_"]
