#!/bin/bash
# sbatch train.sbatch train.py ARGS
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
# RDMA needs the nodes' own memlock limit, not that of the login node.
#SBATCH --propagate=NONE
set -euo pipefail

export BPCM_WEIGHT=${BPCM_WEIGHT:-1}
# bpcm.init() reads Slurm's variables, but torch.distributed needs its own.
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 9000))
srun --kill-on-bad-exit bash -c \
  'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID exec python "$@"' rank "$@"
