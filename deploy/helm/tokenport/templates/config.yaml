apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "tokenport.name" . }}
  labels: {{- include "tokenport.labels" (list . "gateway") | nindent 4 }}
data:
  config.yaml: |
    {{- include "tokenport.config" . | nindent 4 }}
{{- $data := dict }}
{{- range $name, $secret := include "tokenport.secrets" . | fromYaml }}
{{- with $secret.value }}{{ $_ := set $data $name (b64enc .) }}{{ end }}
{{- end }}
{{- if $data }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "tokenport.name" . }}-own-keys
  labels: {{- include "tokenport.labels" (list . "gateway") | nindent 4 }}
data: {{- toYaml $data | nindent 2 }}
{{- end }}
