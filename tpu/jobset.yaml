# One Job for each slice and one Pod for each host. gke.sh fills in the variables.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: ${NAME}
  annotations:
    alpha.jobset.sigs.k8s.io/exclusive-topology: cloud.google.com/gke-nodepool
spec:
  failurePolicy:
    maxRestarts: 10 # When one Pod fails, all start again and resume from the latest checkpoint.
  replicatedJobs:
    - name: slice
      replicas: ${SLICES}
      template:
        spec:
          parallelism: ${HOSTS}
          completions: ${HOSTS}
          backoffLimit: 0
          template:
            spec:
              restartPolicy: Never
              terminationGracePeriodSeconds: 600 # To finish a step and save it.
              serviceAccountName: "${ACCOUNT}"
              hostNetwork: ${HOST_NETWORK} # It is faster between slices, but bypasses Workload Identity.
              dnsPolicy: ClusterFirstWithHostNet
              nodeSelector:
                cloud.google.com/gke-tpu-accelerator: ${ACCELERATOR}
                cloud.google.com/gke-tpu-topology: "${TOPOLOGY}"
              containers:
                - name: train
                  image: "${IMAGE}"
                  command: [jaxrl-llm]
                  args: ${ARGUMENTS}
                  env:
                    - name: HF_HUB_CACHE
                      value: /hub
                    - name: HF_TOKEN
                      valueFrom:
                        secretKeyRef: {name: huggingface, key: token, optional: true}
                  ports:
                    - containerPort: 8471 # Between the chips' hosts.
                    - containerPort: 8080 # Between slices.
                  resources:
                    limits:
                      google.com/tpu: 4
                  volumeMounts:
                    - {name: hub, mountPath: /hub}
              volumes:
                - name: hub # Each host downloads the whole model, which may be larger than a node's disk.
                  emptyDir: {medium: Memory}
