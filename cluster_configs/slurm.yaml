# Workers as SLURM jobs, over TLS with a key made for each run. Needs `pip install ".[jobqueue]"`.
#   sbatch cluster_configs/fit.sbatch data.zarr -k 8 -o result \
#       --cluster-config cluster_configs/slurm.yaml
cluster: slurm
jobs: 4                # worker jobs; the fit starts when the first one runs
worker_timeout: 30m    # how long to wait with no worker running, as when all are queued

# Each job:
cores: 16
processes: 4           # workers, which share the job's cores and memory equally
memory: 32GiB
walltime: "04:00:00"   # keep the quotes, and make it no shorter than --time in fit.sbatch
log_directory: dfcm-logs

# What your site may need:
# queue: compute
# account: my-project
# interface: ib0                        # the network, by a name that every node has
# shared_temp_directory: /shared/$USER  # holds the TLS key; default: your home directory
# local_directory: $TMPDIR              # a node's own disk
# job_script_prologue: ["module load python"]
# job_extra_directives: ["--qos=normal"]
