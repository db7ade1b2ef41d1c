# Qwen3-8B learns from Qwen3-32B on your prompts, on eight GPUs of 80 GB: two serve the teacher, and six train an
# adapter. It has never run on a real GPU. The model to serve is left in runs/qwen3_8b/merged.
# CUDA_VISIBLE_DEVICES=6,7 vllm serve Qwen/Qwen3-32B --tensor-parallel-size 2 --max-model-len 8192 --port 8001
# CUDA_VISIBLE_DEVICES=0,1,2,3,4,5 accelerate launch --config_file examples/accelerate/ddp.yaml --num_processes 6 \
#     -m trl_induced_reward train --config examples/recipes/qwen3_8b.yaml --dataset_name prompts.jsonl
model_name_or_path: Qwen/Qwen3-8B
reward_model: http://localhost:8001
output_dir: runs/qwen3_8b
chat: true
chat_template_kwargs: {enable_thinking: false}  # for reasoning, remove this and raise max_completion_length

use_peft: true
lora_r: 32
lora_target_modules: all-linear
dtype: bfloat16
merge_adapter: true

max_completion_length: 1024
per_device_train_batch_size: 16
max_steps: 200
max_eval_rows: 256
