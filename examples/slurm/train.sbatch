#!/usr/bin/env bash
# Trains with FSDP on all nodes but the last, which serves vLLM. From a shared folder, run:
#
#   sbatch examples/slurm/train.sbatch MODEL CONFIG [--resume] [KEY=VALUE]...
#
# TENSOR_PARALLEL is the number of GPUs that serve. It must divide the model's attention heads.
#
#SBATCH --job-name=thinkrl
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
set -euo pipefail

model=$1 config=$2
shift 2
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
server=${nodes[-1]} first=${nodes[0]} num_trainers=$((${#nodes[@]} - 1))

# The server listens on the cluster's network, so it needs a key. This one lasts for the job.
VLLM_API_KEY=$(python -c 'import secrets; print(secrets.token_hex(24))')
export VLLM_API_KEY

srun --nodes=1 --ntasks=1 --nodelist="$server" \
    thinkrl serve "$model" --host 0.0.0.0 --tensor-parallel-size "${TENSOR_PARALLEL:-1}" &
trap 'kill %1' EXIT

# The trainer waits for the server to come up.
srun --nodes="$num_trainers" --ntasks="$num_trainers" --exclude="$server" --kill-on-bad-exit \
    torchrun --nnodes "$num_trainers" --nproc_per_node "$SLURM_GPUS_PER_NODE" \
    --rdzv_backend c10d --rdzv_endpoint "$first:29500" --rdzv_id "$SLURM_JOB_ID" \
    -m thinkrl train --config "$config" model.name="$model" train.distributed=fsdp \
    rollout.sampler=vllm rollout.vllm.url="http://$server:8000" "$@"
