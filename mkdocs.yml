site_name: trl-induced-reward
theme: readthedocs
nav:
  - Start here: index.md
  - Your job:
      - I have a larger model: teachers.md
      - I have a verifier: verifier.md
      - I have a score or a classifier: scores.md
      - I have a question: judge.md
      - I have demonstrations: demonstrations.md
      - I have only unlabeled prompts: unlabeled.md
      - I have tools: agents.md
      - I have a GRPO or RLOO script: grpo.md
      - I have GPUs: scaling.md
  - Look-up:
      - The defaults: defaults.md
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
