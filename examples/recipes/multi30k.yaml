# German to English: flan-t5-small learns from flan-t5-base, on prompts alone.
# induced-reward train --config examples/recipes/multi30k.yaml --dataset_name DATA/multi30k
task: translation
model_name_or_path: google/flan-t5-small
output_dir: runs/multi30k
template: "Translate German to English: {prompt}"
max_completion_length: 48
teacher_forcing_steps: 0
decodings: greedy

reward_model: google/flan-t5-base
max_steps: 160
per_device_train_batch_size: 8
learning_rate: 2.5e-4

arms:
  sequence_credit: {method: sparse, reward_reduction: balanced, num_generations: 4, learning_rate: 1e-4}
  larger_outputs: {method: self_training, labeler_name_or_path: google/flan-t5-base, max_steps: 200, disable_dropout: true}
