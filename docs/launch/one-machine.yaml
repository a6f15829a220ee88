# accelerate launch --config_file docs/launch/one-machine.yaml scripts/pretrain.py
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU  # Without a GPU, the processes run on the CPU.
num_machines: 1
num_processes: 2
mixed_precision: "no"  # train.precision decides.
