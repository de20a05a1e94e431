#!/usr/bin/env bash
# Trains with one process for each task, and requeues itself until the run is finished. Activate the environment, then:
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=8 scripts/train.sbatch data=coco data.root=PATH
# Options before the script's name replace those below, and what follows it goes to `captioner train`.
#SBATCH --job-name=captioner
#SBATCH --ntasks-per-node=2
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}  # some versions of srun do not inherit it
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$SRUN_CPUS_PER_TASK}
options=(--kill-on-bad-exit)
# --gpus-per-task hides each task's GPU from the others, and NCCL then cannot connect them.
if [[ -n ${SLURM_JOB_GPUS:-} ]]; then
  if srun --gres-flags=allow-task-sharing --version &>/dev/null; then  # SLURM 23.11.4 or later
    options+=(--gres-flags=allow-task-sharing)
  else
    unset SLURM_GPUS_PER_TASK  # --gpu-bind=none would unset CUDA_VISIBLE_DEVICES, and expose other jobs' GPUs
  fi
fi
exec srun "${options[@]}" captioner train trainer=ddp "$@"
