# The thesis's full-size settings, for 4 GPUs. This recipe has not been run in full.
# The thesis reports, on its own splits, BLEU2 / BLEU4 8.96 / 3.69 after teacher forcing and 11.02 / 4.30 after this.
# It does not give its numbers of steps, and its first stage warms up for 4,000 steps where ours does not.
# accelerate launch --num_processes 4 -m trl_induced_reward train --config examples/recipes/thesis_dailydialog.yaml --dataset_name DATA/dailydialog
task: dialogue
method: thesis
model_name_or_path: google-t5/t5-base
output_dir: runs/thesis_dailydialog
template: "reply: {prompt}"
teacher_forcing_steps: 2000
teacher_forcing_batch_size: 256  # with 4 processes, about 32,000 tokens
per_device_train_batch_size: 256
max_steps: 20000
save_steps: 1000
