{{/* Each secret, under the name of the environment variable that carries it. */}}
{{- define "tokenport.secrets" -}}
{{- $secrets := dict -}}
{{- range $index, $key := .Values.apiKeys -}}
{{- $_ := set $secrets (printf "TOKENPORT_KEY_%s" ($key.name | sha256sum | trunc 8)) (pick $key "value" "secretKeyRef") -}}
{{- if ne (len (pick $key "value" "secretKeyRef")) 1 -}}
{{- fail (printf "apiKeys[%d] needs either value or secretKeyRef" $index) -}}
{{- end -}}
{{- end -}}
{{- range $name, $secret := dict "TOKENPORT_ADMIN_KEY" .Values.adminKey "TOKENPORT_SHARED_LIMITS_URL" .Values.sharedLimitsUrl -}}
{{- if gt (len $secret) 1 -}}
{{- fail "adminKey and sharedLimitsUrl take either value or secretKeyRef" -}}
{{- else if $secret -}}
{{- $_ := set $secrets $name $secret -}}
{{- end -}}
{{- end -}}
{{- toYaml $secrets -}}
{{- end -}}

{{/* The gateway's config file. */}}
{{- define "tokenport.config" -}}
{{- $config := deepCopy .Values.config -}}
{{- if or $config.api_keys $config.admin_key -}}
{{- fail "config goes into a ConfigMap: give its keys as apiKeys and adminKey" -}}
{{- end -}}
{{- if not $config.models -}}
{{- $_ := set $config "models" (dict "smol" (dict "source" "HuggingFaceTB/SmolLM2-135M-Instruct")) -}}
{{- end -}}

{{- range $name, $engine := .Values.engines -}}
{{- $model := get $config.models $engine.model | required (printf "engines.%s.model is not one of config.models" $name) -}}
{{- $url := printf "http://%s-%s.%s.svc:8000" (include "tokenport.name" $) $name $.Release.Namespace -}}
{{- $replica := dict "name" $name "engine" $engine.kind "url" $url "discover" "dns" "model" $engine.model -}}
{{- $_ := set $model "replicas" (append ($model.replicas | default list) (merge $replica ($engine.replica | default dict))) -}}
{{- end -}}

{{- range .Values.apiKeys -}}
{{- $key := set (omit . "value" "secretKeyRef") "key" (printf "${TOKENPORT_KEY_%s}" (.name | sha256sum | trunc 8)) -}}
{{- $_ := set $config "api_keys" (append ($config.api_keys | default list) $key) -}}
{{- end -}}
{{- if .Values.adminKey -}}
{{- $_ := set $config "admin_key" "${TOKENPORT_ADMIN_KEY}" -}}
{{- end -}}
{{- if .Values.sharedLimitsUrl -}}
{{- $_ := set $config "shared_limits" (set ($config.shared_limits | default dict) "url" "${TOKENPORT_SHARED_LIMITS_URL}") -}}
{{- end -}}
{{- if .Values.stateVolume -}}
{{- $_ := set $config "state_dir" "/state" -}}
{{- end -}}
{{- toYaml $config -}}
{{- end -}}

{{- define "tokenport.image" -}}
{{- $suffix := "" -}}
{{- range (include "tokenport.config" . | fromYaml).models -}}
{{- range .replicas | default (list dict) -}}
{{- if not .url }}{{ $suffix = "-engines" }}{{ end -}}
{{- end -}}
{{- end -}}
{{- .Values.image.repository }}:{{ .Values.image.tag | default (print .Chart.AppVersion $suffix) -}}
{{- end -}}
