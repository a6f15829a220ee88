# On each machine, with its own rank:
#   accelerate launch --config_file docs/launch/several-machines.yaml \
#     --machine_rank 0 --main_process_ip ADDRESS_OF_MACHINE_0 scripts/pretrain.py --out runs/coco
# On CPUs, set GLOO_SOCKET_IFNAME to the interface between the machines if a host's name resolves to loopback.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16  # Of all machines together.
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"  # train.precision decides.
