{{- if (.Values.trainerPort).enabled }}
{{- $name := printf "%s-trainer" (include "tokenport.name" .) }}
{{- $gateway := list . "gateway" }}
{{- if not .Values.trainerPort.from }}
{{- fail "trainerPort.from must name the trainers' pods, since that port needs no key" }}
{{- end }}
{{- if hasKey .Values.engines "trainer" }}
{{- fail "with trainerPort, no engine can be named trainer" }}
{{- end }}
# A Service of its own, so that a LoadBalancer for clients never exposes this port.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "tokenport.labels" (list . "trainer") | nindent 4 }}
spec:
  selector: {{- include "tokenport.selector" $gateway | nindent 4 }}
  ports: [{name: trainer, port: {{ .Values.trainerPort.port }}, targetPort: trainer}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "tokenport.labels" $gateway | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "tokenport.selector" $gateway | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
    - ports: [{port: trainer}]
      from: {{ toJson .Values.trainerPort.from }}
{{- end }}
