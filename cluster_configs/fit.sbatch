#!/usr/bin/env bash
# Runs `dfcm fit` with the arguments given, and requeues it after an interruption. Each new run
# resumes from the last checkpoint. Submit it from the environment in which dfcm is installed:
#
#   sbatch cluster_configs/fit.sbatch data.zarr -k 8 -o result \
#       --cluster-config cluster_configs/slurm.yaml
#
# These resources are for the driver and the scheduler. The workers are jobs of their own.
#SBATCH --job-name=dfcm
#SBATCH --cpus-per-task=2
#SBATCH --mem=8G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --output=dfcm-%j.log
#SBATCH --open-mode=append
set -u

max_restarts=${DFCM_MAX_RESTARTS:-50}  # for any reason
max_retries=${DFCM_MAX_RETRIES:-3}     # after a cluster failure
retries_file=.dfcm-$SLURM_JOB_ID.retries
retries=$(cat "$retries_file" 2>/dev/null || echo 0)

signal=
trap 'signal=USR1; kill -TERM $! 2>/dev/null' USR1  # the time limit is near
trap 'signal=TERM; kill -TERM $! 2>/dev/null' TERM  # pre-emption or scancel

# In the background, since bash runs no trap while a foreground command runs.
dfcm fit "$@" &
# A trap cuts `wait` short, and dfcm needs time to cancel its workers.
while kill -0 $! 2>/dev/null; do wait $!; done
wait $!
status=$?

reason=
if ((status == 4 || status > 128)); then
    if [[ $(scontrol show job "$SLURM_JOB_ID") == *\ PreemptTime=[0-9]* ]]; then
        reason="pre-emption"
    elif [[ $signal == USR1 ]]; then
        reason="the time limit"
    elif [[ -z $signal ]] && ((status == 4 && retries < max_retries)); then
        echo $((retries + 1)) >"$retries_file"
        reason="a cluster failure"
    fi
fi

if [[ -n $reason ]] && ((${SLURM_RESTART_COUNT:-0} < max_restarts)); then
    echo "dfcm was stopped by $reason; requeueing." >&2
    scontrol requeue "$SLURM_JOB_ID"
else
    echo "dfcm exited with code $status; this script does not requeue it." >&2
    rm -f "$retries_file"
fi
exit "$status"
