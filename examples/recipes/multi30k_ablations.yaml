# The reverse-KL update on translation, less one part at a time.
# python examples/benchmarks/arms.py --config examples/recipes/multi30k_ablations.yaml --dataset_name DATA/multi30k
task: translation
model_name_or_path: google/flan-t5-small
output_dir: runs/multi30k_ablations
template: "Translate German to English: {prompt}"
max_completion_length: 48
teacher_forcing_steps: 0
decodings: greedy
eval_split: validation
max_eval_rows: 500

reward_model: google/flan-t5-base
max_steps: 40
per_device_train_batch_size: 8
learning_rate: 5e-4
entropy_coef: 1.0
num_generations: 2
probe_size: 48
sync_steps: 10
top_k: 4

arms:
  no_exact_term: {exact_term: false}
  no_ratio: {sync_steps: 1}
  discount_0: {discount: 0.0}
  discount_1: {discount: 1.0}
  no_entropy_bonus: {entropy_coef: 0.0}
  sequence_credit: {method: sparse, exact_term: false, entropy_coef: 0.0, num_generations: 4, learning_rate: 1e-4}
  larger_outputs: {method: self_training, labeler_name_or_path: google/flan-t5-base, max_steps: 50}
