task: paraphrase
model_name_or_path: google-t5/t5-small
output_dir: runs/quora
template: "paraphrase: {prompt}"
max_completion_length: 40
max_pairs: 4000
decodings: greedy

reward_model: runs/quora_reward
max_steps: 200
learning_rate: 5e-4
entropy_coef: 1.0
sync_steps: 10
num_generations: 1
top_k: 4
copy_penalty: 0.55

arms:
  self_training: {method: self_training, learning_rate: 1e-4}
  teacher_forcing: {method: teacher_forcing, learning_rate: 1e-4}
  no_copy_penalty: {copy_penalty: 0.0}
