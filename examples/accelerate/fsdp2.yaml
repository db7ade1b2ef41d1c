# accelerate launch --config_file examples/accelerate/fsdp2.yaml --num_processes 8 examples/paraphrase.py
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 2
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT  # so that what is saved loads with from_pretrained
