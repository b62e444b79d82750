{{- $name := printf "%s-operator" .Release.Name }}
{{- $kind := ternary "ClusterRole" "Role" .Values.clusterWide }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ include "kilter.labels" . }}
---
# It reads no secrets and enters no pod. With neither `bind` nor `escalate`, it can give a job only rights that
# it has itself, which is why it has those on leases, and `get` on pods and namespaces.
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $name }}
  {{- if not .Values.clusterWide }}
  namespace: {{ .Release.Namespace }}
  {{- end }}
  labels: {{ include "kilter.labels" . }}
rules:
  - {apiGroups: [kilter.dev], resources: [trainingjobs], verbs: [list, watch, delete]}
  - {apiGroups: [kilter.dev], resources: [trainingjobs/status], verbs: [update]}
  - {apiGroups: [apps], resources: [replicasets], verbs: [get, list, watch, create, delete]}
  - {apiGroups: [apps], resources: [replicasets/scale], verbs: [patch]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, watch, create, patch]}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [serviceaccounts], verbs: [get, create, patch]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [roles, rolebindings], verbs: [get, create, patch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [get, create, patch]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [list, watch, create]}
  {{- if .Values.clusterWide }}
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name }}
  {{- if not .Values.clusterWide }}
  namespace: {{ .Release.Namespace }}
  {{- end }}
  labels: {{ include "kilter.labels" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}]
{{- if .Values.clusterWide }}
---
# Whoever may run or see pods in a namespace may run or see TrainingJobs there.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-edit
  labels: {rbac.authorization.k8s.io/aggregate-to-edit: "true"}
rules:
  - apiGroups: [kilter.dev]
    resources: [trainingjobs, trainingjobs/scale]
    verbs: [get, create, update, patch, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-view
  labels: {rbac.authorization.k8s.io/aggregate-to-view: "true"}
rules: [{apiGroups: [kilter.dev], resources: [trainingjobs], verbs: [get, list, watch]}]
{{- end }}
