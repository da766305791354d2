# One fit on a cluster of its own. Needs the dask-kubernetes operator.
# Set the image, the volume claim and dfcm's arguments, then make this run's TLS key and start:
#   openssl req -x509 -newkey rsa:3072 -nodes -subj /CN=dfcm-fit -days 365 -keyout /dev/stdout |
#     kubectl create secret generic dfcm-fit-tls --from-file=tls.pem=/dev/stdin
#   kubectl apply -f cluster_configs/kubernetes/daskjob.yaml
# No pod starts without that Secret. Afterwards, delete the job and its key:
#   kubectl delete daskjob/dfcm-fit networkpolicy/dfcm-fit secret/dfcm-fit-tls
# To rename the job, replace every "dfcm-fit" in this file.

# A second barrier beside TLS. It takes effect only if the network plugin enforces policies.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dfcm-fit
spec:
  podSelector:
    matchLabels:
      dask.org/cluster-name: dfcm-fit  # the operator puts this on each pod of the job
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              dask.org/cluster-name: dfcm-fit
---
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: dfcm-fit
spec:
  job:
    spec:
      restartPolicy: Never  # OnFailure would rerun bad input and non-convergence for ever
      automountServiceAccountToken: false
      securityContext: &unprivileged
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
      volumes: &volumes
        - name: data
          persistentVolumeClaim:
            claimName: dfcm-data  # ReadWriteMany: the workers read and write it too
        - &tls-volume
          name: tls
          secret:
            secretName: dfcm-fit-tls
            defaultMode: 0440  # readable by fsGroup only
      containers:
        - name: driver
          image: &image registry.example.com/dfcm:latest
          env: &environment
            # The operator would set a tcp:// address.
            - {name: DASK_SCHEDULER_ADDRESS, value: "tls://dfcm-fit-scheduler:8786"}
            - {name: DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION, value: "True"}
            # tls.pem holds the private key and its self-signed certificate.
            - {name: DASK_DISTRIBUTED__COMM__TLS__CA_FILE, value: /etc/dfcm-tls/tls.pem}
            - {name: DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT, value: /etc/dfcm-tls/tls.pem}
            - {name: DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__CERT, value: /etc/dfcm-tls/tls.pem}
            - {name: DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT, value: /etc/dfcm-tls/tls.pem}
            # dask's HTTP servers have no authentication, so they get no pages.
            - {name: DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES, value: "[]"}
            - {name: DASK_DISTRIBUTED__WORKER__HTTP__ROUTES, value: "[]"}
          args: [/data/input.zarr, -k, "8", -o, /data/result, --worker-timeout, 10m, --json]
          command:
            - sh
            - -c
            - |
              # Exit code 4: the cluster failed or is not up yet. The same command resumes.
              trap 'kill -TERM $!; wait $!; exit 143' TERM
              for attempt in 1 2 3 4 5 6 7 8 9 10; do
                dfcm fit "$@" &
                wait $!
                status=$?
                [ $status -eq 4 ] || break
              done
              exit $status
            - driver
          volumeMounts: &mounts
            - name: data
              mountPath: /data
            - &tls-mount
              name: tls
              mountPath: /etc/dfcm-tls
              readOnly: true
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
  cluster:
    spec:
      worker:
        replicas: 4
        spec:
          automountServiceAccountToken: false
          securityContext: *unprivileged
          volumes: *volumes
          containers:
            - name: worker
              image: *image
              command: [dask, worker]
              args:
                - --name=$(DASK_WORKER_NAME)
                - --nthreads=4
                - --memory-limit=7GiB
                - --no-dashboard
                - --dashboard-address=127.0.0.1:0
                - --preload=dfcm.dataflow.tls
                - --preload-nanny=dfcm.dataflow.tls
              env: *environment
              volumeMounts: *mounts
              resources:
                requests: {cpu: "4", memory: 8Gi}
                limits: {memory: 8Gi}
      scheduler:
        spec:
          automountServiceAccountToken: false
          securityContext: *unprivileged
          volumes: [*tls-volume]
          containers:
            - name: scheduler
              image: *image
              command: [dask, scheduler]
              args:
                - --protocol=tls
                - --port=8786
                - --no-dashboard
                - --dashboard-address=127.0.0.1:0
                - --preload=dfcm.dataflow.tls
              env: *environment
              volumeMounts: [*tls-mount]
              ports:
                - name: tcp-comm
                  containerPort: 8786
                  protocol: TCP
              resources:
                requests: {cpu: "1", memory: 4Gi}
                limits: {memory: 4Gi}
        service:
          type: ClusterIP
          selector:
            dask.org/cluster-name: dfcm-fit
            dask.org/component: scheduler
          ports:
            - name: tcp-comm
              protocol: TCP
              port: 8786
              targetPort: tcp-comm
