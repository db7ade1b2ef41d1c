task: question_generation
model_name_or_path: google-t5/t5-small
output_dir: runs/squad_gold
template: "ask: {prompt}"
max_completion_length: 40
max_pairs: 2000
unlabeled_fraction: 0.0
teacher_forcing_steps: 250
decodings: greedy

method: gold_s
max_steps: 100
sync_steps: 20

arms:
  teacher_forcing: {method: teacher_forcing}
