# The thesis's full-size settings, for 4 GPUs. This recipe has not been run in full.
# The thesis reports, on its own splits, iBLEU4 23.27 after teacher forcing and 23.78 after this.
# It does not give its numbers of steps, and its first stage warms up for 4,000 steps where ours does not.
# accelerate launch --num_processes 4 -m trl_induced_reward train --config examples/recipes/thesis_quora.yaml --dataset_name DATA/quora
task: paraphrase
method: thesis
model_name_or_path: google-t5/t5-base
output_dir: runs/thesis_quora
template: "paraphrase: {prompt}"
teacher_forcing_steps: 2000
teacher_forcing_batch_size: 256  # with 4 processes, about 32,000 tokens
per_device_train_batch_size: 256
max_steps: 20000
save_steps: 1000
