# The size at which docs/studies.md tests the thesis's claims.
# python examples/studies/sync_steps.py --config examples/recipes/studies.yaml --dataset_name DATA/dailydialog
task: dialogue
model_name_or_path: google-t5/t5-small
output_dir: runs/studies
start_dir: runs/dailydialog/start  # shared with dailydialog.yaml
template: "reply: {prompt}"
max_completion_length: 40
max_pairs: 4000
teacher_forcing_steps: 250

max_steps: 60
per_device_train_batch_size: 8
learning_rate: 1e-4  # for the thesis preset too, whose own rate would not move the model in so few steps
regression_steps: 100
curve_rows: 200
eval_split: validation
max_eval_rows: 500

arms:  # for examples/benchmarks/arms.py
  collapse: {method: thesis, learning_rate: 1e-3, sync_steps: 20, probe_steps: 10, collapse_guard: stop}
