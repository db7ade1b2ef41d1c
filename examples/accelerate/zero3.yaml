# accelerate launch --config_file examples/accelerate/zero3.yaml --num_processes 8 examples/paraphrase.py
# For ZeRO 2, change zero_stage.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
mixed_precision: bf16
num_machines: 1
num_processes: 2
deepspeed_config:
  zero_stage: 3
  zero3_save_16bit_model: true  # so that what is saved loads with from_pretrained
