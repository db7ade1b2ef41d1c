# Questions from an answer and its sentence, by GOLD-p.
# Expect test BLEU4 to rise from 18.9 to about 20.9. On the validation split the gain is within noise.
# induced-reward train --config examples/recipes/squad_gold.yaml --dataset_name DATA/squad_qg
task: question_generation
model_name_or_path: google-t5/t5-small
output_dir: runs/squad_gold
template: "ask: {prompt}"
max_completion_length: 40
max_pairs: 2000
unlabeled_fraction: 0.0
teacher_forcing_steps: 250
decodings: greedy

method: gold_p
max_steps: 80
learning_rate: 1e-4
sync_steps: 20
weight_floor: 0.2

arms:
  teacher_forcing: {method: teacher_forcing, label_smoothing_factor: 0.0}
