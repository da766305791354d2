# Four cores and 4 GiB in all, which leaves a laptop usable. TLS on 127.0.0.1 only.
#   dfcm fit data.zarr -k 8 -o result --cluster-config cluster_configs/laptop.yaml
cluster: local
workers: 2           # processes
threads: 2           # per worker
memory_limit: 2GiB   # per worker
