# Every method on Quora, at a size that fits 2 cores. Thirty steps show the report, and are too few to rank them.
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
regression_steps: 50
curve_rows: 100
max_eval_rows: 500
decodings: greedy
