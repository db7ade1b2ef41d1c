site_name: trl-induced-reward
theme: readthedocs
nav:
  - Quick start: index.md
  - A reward from demonstrations: demonstrations.md
  - Learning from a teacher: teachers.md
  - A model as a reward: rewards.md
  - Chat models: chat.md
  - Training on your own data: data.md
  - Choosing a method: methods.md
  - Several GPUs and memory: scaling.md
  - Reading the logs: logs.md
  - The mathematics: mathematics.md
  - Results: results.md
  - The sources' claims: studies.md
  - Speed: speed.md
  - Settings: settings.md
  - Reference: reference.md
exclude_docs: "*.py"
markdown_extensions: [tables, fenced_code]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
            filters: ["!^_"]
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
