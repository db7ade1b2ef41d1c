# Paraphrases: t5-small learns from a larger model that saw the same pairs. Run quora_reward.yaml first.
# Read self-BLEU4 beside iBLEU4: copying the input scores nearly as well as fine-tuning.
# induced-reward train --config examples/recipes/quora.yaml --dataset_name DATA/quora
task: paraphrase
model_name_or_path: google-t5/t5-small
output_dir: runs/quora
template: "paraphrase: {prompt}"
max_completion_length: 40
max_pairs: 4000
decodings: greedy

reward_model: runs/quora_reward
seed: 1
max_steps: 200
learning_rate: 5e-4
entropy_coef: 1.0
num_generations: 2
top_k: 4
target_length: start
copy_penalty: 0.15

arms:
  self_training: {method: self_training, learning_rate: 1e-4}
  teacher_forcing: {method: teacher_forcing, learning_rate: 1e-4}
