{{- $name := include "tokenport.name" . }}
{{- $gateway := list . "gateway" }}
{{- /* An upgrade with --reuse-values can lack it. */}}
{{- $trainer := .Values.trainerPort | default dict }}
{{- $shutdown := .Values.config.shutdown | default dict }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "tokenport.labels" $gateway | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicaCount }}
  {{- end }}
  progressDeadlineSeconds: 1800
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels: {{- include "tokenport.selector" $gateway | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tokenport.labels" $gateway | nindent 8 }}
      annotations:
        # A change to the config or to a key replaces the pods.
        checksum/config: {{ include (print .Template.BasePath "/config.yaml") . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- include "tokenport.pod" (list . .Values) | nindent 6 }}
      # With time for the engines in the pod to stop.
      terminationGracePeriodSeconds: {{ add (dig "delay" 0 $shutdown) (dig "grace" 30 $shutdown) 30 }}
      affinity:
        {{- with .Values.affinity }}{{ toYaml . | nindent 8 }}{{ else }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "tokenport.selector" $gateway | nindent 20 }}
        {{- end }}
      containers:
        - name: gateway
          image: {{ include "tokenport.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [serve, --config, /etc/tokenport/config.yaml, --host, 0.0.0.0
            {{- if gt (int .Values.workers) 1 }}, --workers, {{ .Values.workers | quote }}{{ end }}
            {{- if $trainer.enabled }}, --trainer-host, 0.0.0.0, --trainer-port, "8001"{{ end }}]
          ports:
            - {name: http, containerPort: 8000}
            {{- if $trainer.enabled }}
            - {name: trainer, containerPort: 8001}
            {{- end }}
          env:
            - {name: HF_HOME, value: /cache}
            {{- range $variable, $secret := include "tokenport.secrets" . | fromYaml }}
            - name: {{ $variable }}
              valueFrom:
                secretKeyRef: {{ $secret.secretKeyRef | default (dict "name" (print $name "-own-keys") "key" $variable) | toJson }}
            {{- end }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          securityContext: {{ toJson .Values.securityContext }}
          volumeMounts:
            - {name: config, mountPath: /etc/tokenport, readOnly: true}
            {{- if .Values.stateVolume }}
            - {name: state, mountPath: /state}
            {{- end }}
            {{- include "tokenport.volumeMounts" .Values | nindent 12 }}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
        {{- with .Values.stateVolume }}
        - {{ merge (dict "name" "state") . | toJson }}
        {{- end }}
        {{- include "tokenport.volumes" .Values | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "tokenport.labels" $gateway | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "tokenport.selector" $gateway | nindent 4 }}
  ports: [{name: http, port: {{ .Values.service.port }}, targetPort: http}]
