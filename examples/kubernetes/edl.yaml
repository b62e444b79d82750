# Paddle's fault-tolerant demo, in EDL's format. docs/kubernetes.md says how to put it on the volume.
apiVersion: paddlepaddle.org/v1
kind: TrainingJob
metadata:
  name: line
spec:
  image: IMAGE
  fault_tolerant: true
  volumes: [{name: data, persistentVolumeClaim: {claimName: kilter}}]
  VolumeMounts: [{name: data, mountPath: /data}]
  trainer:
    entrypoint: python train_ft.py /data/line --passes 300
    workspace: /data/fit_a_line
    min-instance: 2
    max-instance: 2
  pserver:
    min-instance: 2
    max-instance: 2
