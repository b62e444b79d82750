# Built from deploy/Dockerfile. Required.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# With false, the operator has rights in its own namespace alone. It then cannot see the nodes, and gives
# every job its most workers.
clusterWide: true
# The part of the cluster's CPU and memory that jobs with a range of workers may grow to fill.
maxLoad: 0.97

# The user of the operator's pod. With null, and always on OpenShift, the cluster chooses.
runAsUser: 65532

# A cluster-wide operator keeps a copy of every pod's description.
resources:
  requests: {cpu: 20m, memory: 64Mi}
  limits: {memory: 2Gi}
nodeSelector: {}
tolerations: []
