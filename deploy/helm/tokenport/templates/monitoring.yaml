{{- $name := include "tokenport.name" . }}
{{- $labels := include "tokenport.labels" (list . "gateway") | fromYaml }}
{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{ merge dict .Values.serviceMonitor.labels $labels | toJson }}
spec:
  selector:
    matchLabels: {{- include "tokenport.selector" (list . "gateway") | nindent 6 }}
  endpoints: [{port: http, path: /metrics, interval: {{ .Values.serviceMonitor.interval }}}]
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{ merge dict .Values.prometheusRule.labels $labels | toJson }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{ merge dict .Values.dashboard.labels $labels | toJson }}
data:
  tokenport.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
