# Qwen3-1.7B learns from Qwen3-8B on your prompts, on one GPU of 80 GB. It has never run on a real GPU.
# induced-reward train --config examples/recipes/qwen3_1.7b.yaml --dataset_name prompts.jsonl
# The learning rate, the sync period, the teacher's precision and the tokens in a pass are left to their defaults.
model_name_or_path: Qwen/Qwen3-1.7B
reward_model: Qwen/Qwen3-8B
output_dir: runs/qwen3_1.7b
chat: true
chat_template_kwargs: {enable_thinking: false}  # for reasoning, remove this and raise max_completion_length

max_completion_length: 1024
per_device_train_batch_size: 32
max_steps: 200
max_eval_rows: 256
