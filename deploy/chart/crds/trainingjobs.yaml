# The kilter binary holds a copy of this file, and checks jobs against it without a cluster. It does not read
# x-kubernetes-validations: src/operator/training_job.c has the same rules.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: trainingjobs.kilter.dev
spec:
  group: kilter.dev
  scope: Namespaced
  names: {kind: TrainingJob, plural: trainingjobs, singular: trainingjob, shortNames: [tj]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
        scale: {specReplicasPath: .spec.workers.count, statusReplicasPath: .status.runningWorkers}
      additionalPrinterColumns:
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: Workers, type: string, jsonPath: .status.workers}
        - {name: Step, type: string, jsonPath: .status.progress}
        - {name: Loss, type: string, jsonPath: .status.loss}
        - {name: Reason, type: string, jsonPath: .status.reason}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Message, type: string, jsonPath: .status.message, priority: 1}
      schema:
        openAPIV3Schema:
          type: object
          description: A Kilter training job.
          required: [spec]
          x-kubernetes-validations:
            - rule: self.metadata.name.matches('^[a-z0-9]([-a-z0-9]{0,46}[a-z0-9])?$')
              message: the name must be at most 48 small letters, digits and dashes
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              description: >-
                workers.count, workers.max, servers.count and ttlSecondsAfterFinished change while the job runs.
                Any other change starts its pods again, from the last checkpoint.
              required: [image]
              x-kubernetes-validations:
                - rule: "(has(self.train) ? 1 : 0) + (has(self.command) ? 1 : 0) + (has(self.paddle) ? 1 : 0) == 1"
                  message: give one of train, command and paddle
                - rule: has(self.volume) || has(self.paddle) || (has(self.out) && self.out.startsWith('s3://'))
                  message: volume is missing, and out is not in a bucket
                - rule: >-
                    !has(self.replicas) || !has(self.servers) || !has(self.servers.count) ||
                    self.servers.count >= self.replicas
                  message: servers.count is below replicas
              properties:
                image:
                  type: string
                  minLength: 1
                  description: Of every pod whose template names no other. It has kilter on its PATH.
                train:
                  type: array
                  minItems: 1
                  items: {type: string}
                  description: The data and training flags of `kilter train`, for a built-in model.
                command:
                  type: array
                  minItems: 1
                  items: {type: string}
                  description: Your own worker, as after `kilter run --`.
                threads:
                  type: integer
                  minimum: 1
                  maximum: 1024
                  description: Compute threads in each worker of `command`. Default 1.
                workingDir: {type: string, description: Of the workers. Default the image's.}
                volume:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  description: >-
                    A volume source, such as {persistentVolumeClaim: {claimName: NAME}}, that all the pods mount
                    at /data. It outlives the job.
                out:
                  type: string
                  pattern: ^(/|s3://)
                  description: The job's folder. With s3://BUCKET/PATH it needs no volume. Default /data/NAME.
                from:
                  type: string
                  pattern: ^(/|s3://)
                  description: A finished job's folder, or a model file, to start from. All pods must see it.
                strategy:
                  type: string
                  enum: [auto, ps, ps-balanced, partitioned-ps, uneven-partitioned-ps, allreduce, partitioned-allreduce, parallax]
                  description: Where the model lives. With all-reduce there are no server pods. Default auto.
                replicas:
                  type: integer
                  minimum: 1
                  maximum: 64
                  description: Copies of each partition. Above 1, a second master stands by. Default 1.
                retries:
                  type: integer
                  minimum: 0
                  maximum: 1000
                  description: How often one process may crash, with no new step, before the job fails. Default 2.
                suspend: {type: boolean, description: While it is true the job has no pods. It then goes on from its checkpoint.}
                ttlSecondsAfterFinished:
                  type: integer
                  minimum: 0
                  description: The job is deleted this long after it has ended. Its folder stays.
                schedulerName: {type: string, minLength: 1, description: Of every pod.}
                env: &env
                  type: array
                  description: Of every pod's own container.
                  items:
                    type: object
                    required: [name]
                    properties:
                      name: {type: string, minLength: 1}
                      value: {type: string}
                      valueFrom: &object {type: object, x-kubernetes-preserve-unknown-fields: true}
                workers:
                  type: object
                  description: The pods that compute gradients.
                  x-kubernetes-validations:
                    - rule: "!has(self.min) || !has(self.max) || self.max >= self.min"
                      message: max is below min
                    - rule: "!has(self.min) || !has(self.count) || self.count >= self.min"
                      message: count is below min
                  properties:
                    count:
                      type: integer
                      minimum: 1
                      maximum: 1024
                      description: Exactly this many, whatever max is.
                    min:
                      type: integer
                      minimum: 1
                      maximum: 1024
                      description: Training waits while there are fewer. Default 1.
                    max:
                      type: integer
                      minimum: 1
                      maximum: 1024
                      description: Without count, the operator chooses from min to this. Default min.
                    resources: &resources
                      type: object
                      description: As of a container.
                      properties:
                        requests: &quantities
                          type: object
                          additionalProperties: # no type, since 0.5, 2 and 500m are all quantities
                            x-kubernetes-preserve-unknown-fields: true
                            pattern: ^([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                        limits: *quantities
                    nodeSelector: &texts
                      type: object
                      additionalProperties: {type: string}
                    tolerations: &objects
                      type: array
                      items: *object
                    affinity: *object
                    template: &template
                      type: object
                      description: >-
                        A pod template that is laid over Kilter's. Containers, variables and volumes are merged by
                        name, and a container with no name is Kilter's own.
                      properties:
                        metadata:
                          type: object
                          properties: {labels: *texts, annotations: *texts}
                        spec:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          properties:
                            containers: &containers
                              type: array
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                properties:
                                  name: {type: string}
                                  image: {type: string}
                                  env: *env
                                  resources:
                                    type: object
                                    properties: {requests: *quantities, limits: *quantities, claims: *objects}
                            initContainers: *containers
                            nodeSelector: *texts
                            tolerations: *objects
                servers:
                  type: object
                  description: The pods that hold the model.
                  properties:
                    count: {type: integer, minimum: 1, maximum: 64, description: Default replicas.}
                    args:
                      type: array
                      items: {type: string}
                      description: More flags for `kilter pserver`.
                    resources: *resources
                    nodeSelector: *texts
                    tolerations: *objects
                    affinity: *object
                    template: *template
                master:
                  type: object
                  description: The pod that assigns the data and orders the steps.
                  properties:
                    args:
                      type: array
                      items: {type: string}
                      description: More flags for `kilter master`, such as --checkpoint-interval=5m.
                    resources: *resources
                    nodeSelector: *texts
                    tolerations: *objects
                    affinity: *object
                    template: *template
                monitor:
                  type: object
                  description: The pod that reports on the job. It is placed as the master is.
                  properties:
                    resources: *resources
                    template: *template
                paddle:
                  type: object
                  description: A job that runs through paddle_k8s. `kilter submit` makes this from EDL's files.
                  required: [entrypoint]
                  properties:
                    entrypoint: {type: string, minLength: 1}
                    workspace: {type: string}
                    faultTolerant: {type: boolean, description: It needs a shared volume in volumeMounts for its checkpoints.}
                    port: {type: integer, minimum: 1, maximum: 65535, description: Default 7164.}
                    portsNum: {type: integer, minimum: 0, maximum: 1024, description: Default 1.}
                    portsNumForSparse: {type: integer, minimum: 0, maximum: 1024, description: Default 1.}
                    passes: {type: integer, minimum: 1, description: Default 1.}
                    hostNetwork: {type: boolean}
                    etcdImage: {type: string, description: Of the master's etcd sidecar. Default the job's image.}
                # These go into every pod or container as they are.
                envFrom: *objects
                volumes: *objects
                volumeMounts: *objects
                imagePullPolicy: {type: string, enum: [Always, IfNotPresent, Never]}
                imagePullSecrets: *objects
                nodeSelector: *texts
                tolerations: *objects
                affinity: *object
                priorityClassName: {type: string}
                runtimeClassName: {type: string}
                terminationGracePeriodSeconds: {type: integer, minimum: 0}
                securityContext:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  description: Of the pods, in place of user 65532. Any user but root gets no privileges.
                serviceAccountName:
                  type: string
                  minLength: 1
                  description: Of the master, servers and workers, in place of one made for the job.
                podLabels: *texts
                podAnnotations: *texts
            status:
              type: object
              properties:
                phase: {type: string, enum: [Pending, Running, Succeeded, Failed]}
                reason: {type: string, description: One word for what is wrong or awaited.}
                message: {type: string}
                workers: {type: string, description: Running over wanted.}
                runningWorkers: {type: integer}
                wantedWorkers: {type: integer}
                progress: {type: string, description: The step over the total.}
                loss: {type: string}
                bestStep: {type: integer, description: The step of the best model so far.}
                stoppedEarly: {type: boolean}
                modelSha256: {type: string}
                completionTime: {type: string, format: date-time}
                observedGeneration: {type: integer}
                revision: {type: string, description: Labels the pods of this attempt.}
                conditions:
                  type: array
                  description: Succeeded or Failed, once the job has ended.
                  items:
                    type: object
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      lastTransitionTime: {type: string, format: date-time}
