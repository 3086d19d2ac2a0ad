apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Values.name }}
  namespace: {{ quote .Values.namespace }}
binaryData:
  {{- range .Values.files }}
  {{ quote .key }}: {{ $.Files.Get (print "files/" .key) | b64enc | quote }}
  {{- end }}
