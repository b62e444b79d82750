apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-operator
  namespace: {{ .Release.Namespace }}
  labels: {{ include "kilter.labels" . }}
spec:
  # No job waits for it, and its writes can be repeated, so it needs no standby and no election.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{ include "kilter.labels" . }}
  template:
    metadata:
      labels: {{ include "kilter.labels" . }}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8080"}
    spec:
      serviceAccountName: {{ .Release.Name }}-operator
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      securityContext:
        runAsNonRoot: true
        {{- /* OpenShift gives each namespace its own range of users, and refuses any other. */}}
        {{- if and .Values.runAsUser (not (.Capabilities.APIVersions.Has "security.openshift.io/v1")) }}
        runAsUser: {{ int64 .Values.runAsUser }}
        runAsGroup: {{ int64 .Values.runAsUser }}
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ required "name the image that deploy/Dockerfile builds: --set image=IMAGE" .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          command:
            - kilter
            - operator
            - --http=[::]:8080
            {{- if .Values.clusterWide }}
            - --max-load={{ .Values.maxLoad }}
            {{- else if ne (toString .Values.maxLoad) "0.97" }}
            {{- fail "maxLoad needs clusterWide=true: an operator of one namespace cannot see the nodes" }}
            {{- else }}
            - --namespace={{ .Release.Namespace }}
            {{- end }}
          ports: [{name: http, containerPort: 8080}]
          livenessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /readyz, port: http}, timeoutSeconds: 5, periodSeconds: 5}
          resources: {{ toJson .Values.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
