arms:
  other: {method: synced, system_prompt: a}
