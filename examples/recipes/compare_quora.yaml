# Every method on Quora, at a size that fits 2 cores. docs/methods.md has the table to expect.
# induced-reward compare --config examples/recipes/compare_quora.yaml --dataset_name DATA/quora
task: paraphrase
model_name_or_path: google-t5/t5-small
output_dir: runs/compare_quora
template: "paraphrase: {prompt}"
max_completion_length: 40
max_pairs: 4000
methods: all
max_steps: 30
eval_steps: 15
sync_steps: 10
regression_steps: 50
curve_rows: 100
max_eval_rows: 500
decodings: greedy

arms:  # the table's runs hold the length and limit copying
  synced: &held {method: synced, target_length: start, limit_copying: true}
  sparse: {<<: *held, method: sparse}
  regression: {<<: *held, method: regression}
  regression_sparse: {<<: *held, method: regression_sparse}
  bleu: {<<: *held, method: bleu}
  gold_synced: {<<: *held, method: gold_synced}
