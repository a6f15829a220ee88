#!/usr/bin/env bash
# sbatch docs/launch/slurm.sbatch --out /shared/runs/coco --train.batch_size 2048
# Submitting the same line again resumes the run.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=12:00:00
#SBATCH --signal=TERM@120
set -euo pipefail

MAIN=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MAIN PROCESSES=$((SLURM_NNODES * SLURM_GPUS_ON_NODE))

# In single quotes, so that each machine fills in its own rank. Some releases of Slurm do not pass the CPUs on to srun.
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" bash -c 'exec accelerate launch --config_file docs/launch/several-machines.yaml \
  --num_machines "$SLURM_NNODES" --num_processes "$PROCESSES" \
  --machine_rank "$SLURM_NODEID" --main_process_ip "$MAIN" scripts/pretrain.py "$@"' _ "$@"
