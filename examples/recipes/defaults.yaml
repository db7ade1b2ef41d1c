# The defaults under strain, with the start as its own reward. docs/results.md has the scores to expect on three tasks.
# python examples/benchmarks/arms.py --config examples/recipes/defaults.yaml --dataset_name DATA/quora
task: paraphrase
model_name_or_path: google-t5/t5-small
output_dir: runs/defaults
start_dir: runs/quora/start  # shared with quora.yaml
template: "paraphrase: {prompt}"
max_completion_length: 40
max_pairs: 4000
decodings: greedy
eval_split: validation
max_eval_rows: 500

max_steps: 100
per_device_train_batch_size: 8

arms:
  third: {learning_rate: 3.3e-5}
  triple: {learning_rate: 3e-4}
  long: {max_steps: 1000, per_device_train_batch_size: 4}
