# Every core and all the memory of one server. TLS on 127.0.0.1 only.
#   dfcm fit data.zarr -k 8 -o result --cluster-config cluster_configs/large-machine.yaml
cluster: local
threads: 4             # per worker; several processes, since reading holds the GIL at times
# workers: 16          # default: cores / threads
# memory_limit: 16GiB  # per worker; default: an equal share of the machine's memory
