# The reward model of quora.yaml: flan-t5-base, teacher-forced on the same 4,000 pairs.
# induced-reward train --config examples/recipes/quora_reward.yaml --dataset_name DATA/quora
task: paraphrase
method: teacher_forcing
model_name_or_path: google/flan-t5-base
output_dir: runs/quora_reward
template: "paraphrase: {prompt}"
max_completion_length: 40
max_pairs: 4000
teacher_forcing_steps: 0
decodings: greedy

max_steps: 500
learning_rate: 3e-4
