# Replies of the references' length, without loops, from unlabeled subtitles. The gain is length: most are generic.
# induced-reward train --config examples/recipes/dailydialog.yaml --dataset_name DATA/dailydialog
task: dialogue
model_name_or_path: google-t5/t5-small
output_dir: runs/dailydialog
template: "reply: {prompt}"
max_completion_length: 40
max_pairs: 4000
teacher_forcing_steps: 250

max_steps: 120
learning_rate: 1.5e-4
sync_steps: 10
top_k: 3
target_length: references
probe_steps: 10
probe_size: 32
contrast_weight: 0.4
repetition_weight: 10.0  # with less, replies loop while the length controller settles
repetition_ngram: 2

arms:
  self_training: {method: self_training, learning_rate: 1e-4}
  no_length_steering: {target_length: none}
  no_contrast: {contrast_weight: 0.0}
  no_repetition_penalty: {repetition_weight: 0.0}
