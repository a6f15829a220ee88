# accelerate launch --config_file docs/launch/sharded.yaml scripts/pretrain.py
# It is the same as one-machine.yaml with --train.sharded. vtssl ignores the other keys of fsdp_config.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
num_machines: 1
num_processes: 2
mixed_precision: "no"  # train.precision decides.
