# A chat model with LoRA learns to translate from a larger one, on prompts alone.
# Expect sacreBLEU to rise from about 6 to 11, more by style than by accuracy: see docs/results.md.
# induced-reward train --config examples/recipes/chat.yaml --dataset_name DATA/multi30k --max_eval_rows 200
task: translation
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/chat
chat: true
system_prompt: You translate German to English.
template: "Translate to English: {prompt}"
max_completion_length: 32
teacher_forcing_steps: 0
decodings: greedy

use_peft: true
lora_target_modules: all-linear
reward_model: HuggingFaceTB/SmolLM2-360M-Instruct
max_steps: 16
per_device_train_batch_size: 4
learning_rate: 3e-4
