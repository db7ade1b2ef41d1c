site_name: trl-induced-reward
theme: readthedocs
nav:
  - Start here: index.md
  - Your job:
      - I have a larger model: teachers.md
      - I have a question: judge.md
      - I have demonstrations: demonstrations.md
      - I have a verifier: verifier.md
      - I have tools: agents.md
      - I have a GRPO or RLOO script: grpo.md
      - I have GPUs: scaling.md
  - Look-up:
      - Rewards: rewards.md
      - The command: command.md
      - Data: data.md
      - Models: models.md
      - Chat models: chat.md
      - Logs and checkpoints: logs.md
      - How it works: mathematics.md
      - Glossary: glossary.md
      - Settings: settings.md
      - Reference: reference.md
  - Measurements:
      - Results: results.md
      - Speed: speed.md
      - Studies: studies.md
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
