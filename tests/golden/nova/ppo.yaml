---
# Source: hyperlaunch-nova/templates/recipes.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: job-123456
  namespace: "default"
binaryData:
  job-123456-rm.yaml: "cnVuOgogIG1vZGVsX3R5cGU6IGFtYXpvbi5ub3ZhLWxpdGUtdjE6MDozMDBrCiAgbW9kZWxfbmFtZV9vcl9wYXRoOiBub3ZhLWxpdGUvcHJvZAogIGRhdGFfczNfcGF0aDogczM6Ly9kYXRhL3RyYWluLmpzb25sCiAgb3V0cHV0X3MzX3BhdGg6IHMzOi8vZGF0YS9vdXQKICBtbGZsb3dfdHJhY2tpbmdfdXJpOiAnJwogIG1sZmxvd19leHBlcmltZW50X25hbWU6IG15LXBwby1leHBlcmltZW50CiAgbWxmbG93X3J1bl9uYW1lOiBteS1wcG8tcnVuCiAgYWN0b3JfZ2VuZXJhdGlvbl9yZXBsaWNhczogMgogIG5hbWU6IGpvYi0xMjM0NTYKdHJhaW5pbmdfY29uZmlnOgogIG1heF9sZW5ndGg6IDgxOTIKICB0cmFpbmVyOgogICAgbnVtX25vZGVzOiAxCiAgbW9kZWw6CiAgICBnbG9iYWxfYmF0Y2hfc2l6ZTogNDAKICB0YXNrX3R5cGU6IHBwb19ybQo="
  job-123456-cm.yaml: "cnVuOgogIG1vZGVsX3R5cGU6IGFtYXpvbi5ub3ZhLWxpdGUtdjE6MDozMDBrCiAgbW9kZWxfbmFtZV9vcl9wYXRoOiBub3ZhLWxpdGUvcHJvZAogIGRhdGFfczNfcGF0aDogczM6Ly9kYXRhL3RyYWluLmpzb25sCiAgb3V0cHV0X3MzX3BhdGg6IHMzOi8vZGF0YS9vdXQKICBtbGZsb3dfdHJhY2tpbmdfdXJpOiAnJwogIG1sZmxvd19leHBlcmltZW50X25hbWU6IG15LXBwby1leHBlcmltZW50CiAgbWxmbG93X3J1bl9uYW1lOiBteS1wcG8tcnVuCiAgYWN0b3JfZ2VuZXJhdGlvbl9yZXBsaWNhczogMgogIG5hbWU6IGpvYi0xMjM0NTYKdHJhaW5pbmdfY29uZmlnOgogIG1heF9sZW5ndGg6IDgxOTIKICB0cmFpbmVyOgogICAgbnVtX25vZGVzOiAxCiAgbW9kZWw6CiAgICBnbG9iYWxfYmF0Y2hfc2l6ZTogMzIKICAgIG9wdGltOgogICAgICBscjogMy4wZS0wNgogICAgICBuYW1lOiBkaXN0cmlidXRlZF9mdXNlZF9hZGFtCiAgICAgIGFkYW1fd19tb2RlOiB0cnVlCiAgICAgIGVwczogMS4wZS0wNgogICAgICB3ZWlnaHRfZGVjYXk6IDAuMAogICAgICBiZXRhczoKICAgICAgLSAwLjkKICAgICAgLSAwLjk5OQogIHRhc2tfdHlwZTogcHBvX2NtCg=="
  job-123456-am.yaml: "cnVuOgogIG1vZGVsX3R5cGU6IGFtYXpvbi5ub3ZhLWxpdGUtdjE6MDozMDBrCiAgbW9kZWxfbmFtZV9vcl9wYXRoOiBub3ZhLWxpdGUvcHJvZAogIGRhdGFfczNfcGF0aDogczM6Ly9kYXRhL3RyYWluLmpzb25sCiAgb3V0cHV0X3MzX3BhdGg6IHMzOi8vZGF0YS9vdXQKICBtbGZsb3dfdHJhY2tpbmdfdXJpOiAnJwogIG1sZmxvd19leHBlcmltZW50X25hbWU6IG15LXBwby1leHBlcmltZW50CiAgbWxmbG93X3J1bl9uYW1lOiBteS1wcG8tcnVuCiAgYWN0b3JfZ2VuZXJhdGlvbl9yZXBsaWNhczogMgogIG5hbWU6IGpvYi0xMjM0NTYKdHJhaW5pbmdfY29uZmlnOgogIG1heF9sZW5ndGg6IDgxOTIKICB0cmFpbmVyOgogICAgbnVtX25vZGVzOiAxCiAgbW9kZWw6CiAgICBnbG9iYWxfYmF0Y2hfc2l6ZTogNDAKICB0YXNrX3R5cGU6IHBwb19hbmNob3IK"
  job-123456-ag.yaml: "cnVuOgogIG1vZGVsX3R5cGU6IGFtYXpvbi5ub3ZhLWxpdGUtdjE6MDozMDBrCiAgbW9kZWxfbmFtZV9vcl9wYXRoOiBub3ZhLWxpdGUvcHJvZAogIGRhdGFfczNfcGF0aDogczM6Ly9kYXRhL3RyYWluLmpzb25sCiAgb3V0cHV0X3MzX3BhdGg6IHMzOi8vZGF0YS9vdXQKICBtbGZsb3dfdHJhY2tpbmdfdXJpOiAnJwogIG1sZmxvd19leHBlcmltZW50X25hbWU6IG15LXBwby1leHBlcmltZW50CiAgbWxmbG93X3J1bl9uYW1lOiBteS1wcG8tcnVuCiAgYWN0b3JfZ2VuZXJhdGlvbl9yZXBsaWNhczogMgogIG5hbWU6IGpvYi0xMjM0NTYKdHJhaW5pbmdfY29uZmlnOgogIGFjdG9yX21vZGVsX21heF9sZW5ndGg6IDgxOTIKICB0cmFpbmVyOgogICAgbnVtX25vZGVzOiAyCiAgdGFza190eXBlOiBwcG9fYWN0b3JfZ2VuCg=="
  job-123456-at.yaml: "cnVuOgogIG1vZGVsX3R5cGU6IGFtYXpvbi5ub3ZhLWxpdGUtdjE6MDozMDBrCiAgbW9kZWxfbmFtZV9vcl9wYXRoOiBub3ZhLWxpdGUvcHJvZAogIGRhdGFfczNfcGF0aDogczM6Ly9kYXRhL3RyYWluLmpzb25sCiAgb3V0cHV0X3MzX3BhdGg6IHMzOi8vZGF0YS9vdXQKICBtbGZsb3dfdHJhY2tpbmdfdXJpOiAnJwogIG1sZmxvd19leHBlcmltZW50X25hbWU6IG15LXBwby1leHBlcmltZW50CiAgbWxmbG93X3J1bl9uYW1lOiBteS1wcG8tcnVuCiAgYWN0b3JfZ2VuZXJhdGlvbl9yZXBsaWNhczogMgogIG5hbWU6IGpvYi0xMjM0NTYKdHJhaW5pbmdfY29uZmlnOgogIG1heF9sZW5ndGg6IDgxOTIKICBtYXhfc3RlcHM6IDY0MAogIGFjdG9yX21vZGVsX21heF9sZW5ndGg6IDgxOTIKICByZXdhcmRfbW9kZWxfbWF4X2xlbmd0aDogODE5MgogIHRyYWplY3RvcnlfYnVmZmVyX3NjYWxlOiA4CiAgdHJhaW5lcjoKICAgIG51bV9ub2RlczogMgogIG1vZGVsOgogICAgZ2xvYmFsX2JhdGNoX3NpemU6IDE2MAogICAgZW50X2NvZWZmOiAwCiAgICBjbGlwX3JhdGlvOiAwLjIKICAgIGxhbTogMQogICAga2xfbG9zc19jb2VmZjogMC4wCiAgICBrbF9sb3NzX3R5cGU6IGxvd192YXJfa2wKICAgIGtsX3Jld2FyZF9wZW5hbHR5X2NvZWZmOiAwLjAKICAgIGhpZGRlbl9kcm9wb3V0OiAwLjAKICAgIGF0dGVudGlvbl9kcm9wb3V0OiAwLjAKICAgIGZmbl9kcm9wb3V0OiAwLjAKICAgIG9wdGltOgogICAgICBscjogMy4wZS0wNgogICAgICBuYW1lOiBkaXN0cmlidXRlZF9mdXNlZF9hZGFtCiAgICAgIGFkYW1fd19tb2RlOiB0cnVlCiAgICAgIGVwczogMS4wZS0wOAogICAgICB3ZWlnaHRfZGVjYXk6IDAuMAogICAgICBiZXRhczoKICAgICAgLSAwLjkKICAgICAgLSAwLjk5OQogIHRhc2tfdHlwZTogcHBvX2FjdG9yX3RyYWluCg=="

---
# Source: hyperlaunch-nova/templates/pytorchjobs.yaml
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: job-123456-rm
  namespace: "default"
  labels: {"hyperlaunch/job":"job-123456"}
spec:
  runPolicy:
    cleanPodPolicy: Running
    backoffLimit: 5
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: ExitCode
      template:
        metadata:
          labels: {"hyperlaunch/job":"job-123456"}
        spec:
          affinity: {"nodeAffinity":{"requiredDuringSchedulingIgnoredDuringExecution":{"nodeSelectorTerms":[{"matchExpressions":[{"key":"sagemaker.amazonaws.com/instance-group-type","operator":"In","values":["Restricted"]},{"key":"node.kubernetes.io/instance-type","operator":"In","values":["p5.48xlarge","ml.p5.48xlarge"]}]}]}}}
          tolerations: [{"effect":"NoSchedule","key":"nvidia.com/gpu","operator":"Exists"},{"effect":"NoSchedule","key":"sagemaker.amazonaws.com/RestrictedNode","operator":"Equal","value":"Worker"}]
          initContainers:
            - name: init-container
              image: "176779409107.dkr.ecr.us-west-2.amazonaws.com/init-container-repo:latest"
              imagePullPolicy: Always
              env:
                - name: SVC_NAME
                  value: job-123456-rm
                - name: NAMESPACE
                  value: "default"
                - {"name":"AWS_REGION","value":"us-west-2"}
                - {"name":"INSTANCE_TYPE","value":"ml.p5.48xlarge"}
                - {"name":"X_AMZ_SOURCE_ACCOUNT","value":"\u003caccount\u003e"}
              volumeMounts:
                - {name: recipe, mountPath: /config, readOnly: true}
                - {name: init, mountPath: /sagemaker/fsx/init}
                - {name: logs, mountPath: /var/log/aws/clusters}
                - {name: cluster-certificate, mountPath: /etc/kubernetes/pki/ca.crt, readOnly: true}
          containers:
            - name: pytorch
              image: "176779409107.dkr.ecr.us-west-2.amazonaws.com/nova-fine-tune-repo:SMHP-PPO-TRAIN-latest"
              imagePullPolicy: Always
              terminationMessagePolicy: FallbackToLogsOnError
              env:
                - name: SVC_NAME
                  value: job-123456-rm
                - name: NAMESPACE
                  value: "default"
                - {"name":"AWS_REGION","value":"us-west-2"}
                - {"name":"INSTANCE_TYPE","value":"ml.p5.48xlarge"}
                - {"name":"X_AMZ_SOURCE_ACCOUNT","value":"\u003caccount\u003e"}
              resources:
                requests: {"nvidia.com/gpu":8,"vpc.amazonaws.com/efa":32}
                limits: {"nvidia.com/gpu":8,"vpc.amazonaws.com/efa":32}
              securityContext:
                capabilities:
                  add: [IPC_LOCK]
              volumeMounts:
                - {name: recipe, mountPath: /config, readOnly: true}
                - {name: main, mountPath: /sagemaker/fsx/main}
                - {name: outputs, mountPath: /sagemaker/fsx/output_artifacts}
                - {name: logs, mountPath: /var/log/aws/clusters}
                - {name: nvme, mountPath: /tmp}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: recipe
              configMap:
                name: job-123456
                items:
                  - {key: job-123456-rm.yaml, path: config.yaml}
            - {name: init, hostPath: {path: /sagemaker/fsx/init, type: DirectoryOrCreate}}
            - {name: main, hostPath: {path: /sagemaker/fsx/main, type: DirectoryOrCreate}}
            - {name: outputs, hostPath: {path: /sagemaker/fsx/output_artifacts, type: DirectoryOrCreate}}
            - {name: logs, hostPath: {path: /var/log/aws/clusters, type: DirectoryOrCreate}}
            - {name: nvme, hostPath: {path: /opt/dlami/nvme, type: DirectoryOrCreate}}
            - {name: cluster-certificate, hostPath: {path: /etc/kubernetes/pki/ca.crt, type: File}}
            - {name: shm, emptyDir: {medium: Memory}}
---
# Source: hyperlaunch-nova/templates/pytorchjobs.yaml
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: job-123456-cm
  namespace: "default"
  labels: {"hyperlaunch/job":"job-123456"}
spec:
  runPolicy:
    cleanPodPolicy: Running
    backoffLimit: 5
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: ExitCode
      template:
        metadata:
          labels: {"hyperlaunch/job":"job-123456"}
        spec:
          affinity: {"nodeAffinity":{"requiredDuringSchedulingIgnoredDuringExecution":{"nodeSelectorTerms":[{"matchExpressions":[{"key":"sagemaker.amazonaws.com/instance-group-type","operator":"In","values":["Restricted"]},{"key":"node.kubernetes.io/instance-type","operator":"In","values":["p5.48xlarge","ml.p5.48xlarge"]}]}]}}}
          tolerations: [{"effect":"NoSchedule","key":"nvidia.com/gpu","operator":"Exists"},{"effect":"NoSchedule","key":"sagemaker.amazonaws.com/RestrictedNode","operator":"Equal","value":"Worker"}]
          initContainers:
            - name: init-container
              image: "176779409107.dkr.ecr.us-west-2.amazonaws.com/init-container-repo:latest"
              imagePullPolicy: Always
              env:
                - name: SVC_NAME
                  value: job-123456-cm
                - name: NAMESPACE
                  value: "default"
                - {"name":"AWS_REGION","value":"us-west-2"}
                - {"name":"INSTANCE_TYPE","value":"ml.p5.48xlarge"}
                - {"name":"X_AMZ_SOURCE_ACCOUNT","value":"\u003caccount\u003e"}
              volumeMounts:
                - {name: recipe, mountPath: /config, readOnly: true}
                - {name: init, mountPath: /sagemaker/fsx/init}
                - {name: logs, mountPath: /var/log/aws/clusters}
                - {name: cluster-certificate, mountPath: /etc/kubernetes/pki/ca.crt, readOnly: true}
          containers:
            - name: pytorch
              image: "176779409107.dkr.ecr.us-west-2.amazonaws.com/nova-fine-tune-repo:SMHP-PPO-TRAIN-latest"
              imagePullPolicy: Always
              terminationMessagePolicy: FallbackToLogsOnError
              env:
                - name: SVC_NAME
                  value: job-123456-cm
                - name: NAMESPACE
                  value: "default"
                - {"name":"AWS_REGION","value":"us-west-2"}
                - {"name":"INSTANCE_TYPE","value":"ml.p5.48xlarge"}
                - {"name":"X_AMZ_SOURCE_ACCOUNT","value":"\u003caccount\u003e"}
              resources:
                requests: {"nvidia.com/gpu":8,"vpc.amazonaws.com/efa":32}
                limits: {"nvidia.com/gpu":8,"vpc.amazonaws.com/efa":32}
              securityContext:
                capabilities:
                  add: [IPC_LOCK]
              volumeMounts:
                - {name: recipe, mountPath: /config, readOnly: true}
                - {name: main, mountPath: /sagemaker/fsx/main}
                - {name: outputs, mountPath: /sagemaker/fsx/output_artifacts}
                - {name: logs, mountPath: /var/log/aws/clusters}
                - {name: nvme, mountPath: /tmp}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: recipe
              configMap:
                name: job-123456
                items:
                  - {key: job-123456-cm.yaml, path: config.yaml}
            - {name: init, hostPath: {path: /sagemaker/fsx/init, type: DirectoryOrCreate}}
            - {name: main, hostPath: {path: /sagemaker/fsx/main, type: DirectoryOrCreate}}
            - {name: outputs, hostPath: {path: /sagemaker/fsx/output_artifacts, type: DirectoryOrCreate}}
            - {name: logs, hostPath: {path: /var/log/aws/clusters, type: DirectoryOrCreate}}
            - {name: nvme, hostPath: {path: /opt/dlami/nvme, type: DirectoryOrCreate}}
            - {name: cluster-certificate, hostPath: {path: /etc/kubernetes/pki/ca.crt, type: File}}
            - {name: shm, emptyDir: {medium: Memory}}
---
# Source: hyperlaunch-nova/templates/pytorchjobs.yaml
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: job-123456-am
  namespace: "default"
  labels: {"hyperlaunch/job":"job-123456"}
spec:
  runPolicy:
    cleanPodPolicy: Running
    backoffLimit: 5
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: ExitCode
      template:
        metadata:
          labels: {"hyperlaunch/job":"job-123456"}
        spec:
          affinity: {"nodeAffinity":{"requiredDuringSchedulingIgnoredDuringExecution":{"nodeSelectorTerms":[{"matchExpressions":[{"key":"sagemaker.amazonaws.com/instance-group-type","operator":"In","values":["Restricted"]},{"key":"node.kubernetes.io/instance-type","operator":"In","values":["p5.48xlarge","ml.p5.48xlarge"]}]}]}}}
          tolerations: [{"effect":"NoSchedule","key":"nvidia.com/gpu","operator":"Exists"},{"effect":"NoSchedule","key":"sagemaker.amazonaws.com/RestrictedNode","operator":"Equal","value":"Worker"}]
          initContainers:
            - name: init-container
              image: "176779409107.dkr.ecr.us-west-2.amazonaws.com/init-container-repo:latest"
              imagePullPolicy: Always
              env:
                - name: SVC_NAME
                  value: job-123456-am
                - name: NAMESPACE
                  value: "default"
                - {"name":"AWS_REGION","value":"us-west-2"}
                - {"name":"INSTANCE_TYPE","value":"ml.p5.48xlarge"}
                - {"name":"X_AMZ_SOURCE_ACCOUNT","value":"\u003caccount\u003e"}
              volumeMounts:
                - {name: recipe, mountPath: /config, readOnly: true}
                - {name: init, mountPath: /sagemaker/fsx/init}
                - {name: logs, mountPath: /var/log/aws/clusters}
                - {name: cluster-certificate, mountPath: /etc/kubernetes/pki/ca.crt, readOnly: true}
          containers:
            - name: pytorch
              image: "176779409107.dkr.ecr.us-west-2.amazonaws.com/nova-fine-tune-repo:SMHP-PPO-TRAIN-latest"
              imagePullPolicy: Always
              terminationMessagePolicy: FallbackToLogsOnError
              env:
                - name: SVC_NAME
                  value: job-123456-am
                - name: NAMESPACE
                  value: "default"
                - {"name":"AWS_REGION","value":"us-west-2"}
                - {"name":"INSTANCE_TYPE","value":"ml.p5.48xlarge"}
                - {"name":"X_AMZ_SOURCE_ACCOUNT","value":"\u003caccount\u003e"}
              resources:
                requests: {"nvidia.com/gpu":8,"vpc.amazonaws.com/efa":32}
                limits: {"nvidia.com/gpu":8,"vpc.amazonaws.com/efa":32}
              securityContext:
                capabilities:
                  add: [IPC_LOCK]
              volumeMounts:
                - {name: recipe, mountPath: /config, readOnly: true}
                - {name: main, mountPath: /sagemaker/fsx/main}
                - {name: outputs, mountPath: /sagemaker/fsx/output_artifacts}
                - {name: logs, mountPath: /var/log/aws/clusters}
                - {name: nvme, mountPath: /tmp}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: recipe
              configMap:
                name: job-123456
                items:
                  - {key: job-123456-am.yaml, path: config.yaml}
            - {name: init, hostPath: {path: /sagemaker/fsx/init, type: DirectoryOrCreate}}
            - {name: main, hostPath: {path: /sagemaker/fsx/main, type: DirectoryOrCreate}}
            - {name: outputs, hostPath: {path: /sagemaker/fsx/output_artifacts, type: DirectoryOrCreate}}
            - {name: logs, hostPath: {path: /var/log/aws/clusters, type: DirectoryOrCreate}}
            - {name: nvme, hostPath: {path: /opt/dlami/nvme, type: DirectoryOrCreate}}
            - {name: cluster-certificate, hostPath: {path: /etc/kubernetes/pki/ca.crt, type: File}}
            - {name: shm, emptyDir: {medium: Memory}}
---
# Source: hyperlaunch-nova/templates/pytorchjobs.yaml
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: job-123456-ag
  namespace: "default"
  labels: {"hyperlaunch/job":"job-123456"}
spec:
  runPolicy:
    cleanPodPolicy: Running
    backoffLimit: 10
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: ExitCode
      template:
        metadata:
          labels: {"hyperlaunch/job":"job-123456"}
        spec:
          affinity: {"nodeAffinity":{"requiredDuringSchedulingIgnoredDuringExecution":{"nodeSelectorTerms":[{"matchExpressions":[{"key":"sagemaker.amazonaws.com/instance-group-type","operator":"In","values":["Restricted"]},{"key":"node.kubernetes.io/instance-type","operator":"In","values":["p5.48xlarge","ml.p5.48xlarge"]}]}]}}}
          tolerations: [{"effect":"NoSchedule","key":"nvidia.com/gpu","operator":"Exists"},{"effect":"NoSchedule","key":"sagemaker.amazonaws.com/RestrictedNode","operator":"Equal","value":"Worker"}]
          initContainers:
            - name: init-container
              image: "176779409107.dkr.ecr.us-west-2.amazonaws.com/init-container-repo:latest"
              imagePullPolicy: Always
              env:
                - name: SVC_NAME
                  value: job-123456-ag
                - name: NAMESPACE
                  value: "default"
                - {"name":"AWS_REGION","value":"us-west-2"}
                - {"name":"INSTANCE_TYPE","value":"ml.p5.48xlarge"}
                - {"name":"X_AMZ_SOURCE_ACCOUNT","value":"\u003caccount\u003e"}
              volumeMounts:
                - {name: recipe, mountPath: /config, readOnly: true}
                - {name: init, mountPath: /sagemaker/fsx/init}
                - {name: logs, mountPath: /var/log/aws/clusters}
                - {name: cluster-certificate, mountPath: /etc/kubernetes/pki/ca.crt, readOnly: true}
          containers:
            - name: pytorch
              image: "176779409107.dkr.ecr.us-west-2.amazonaws.com/nova-fine-tune-repo:SMHP-PPO-TRT-latest"
              imagePullPolicy: Always
              terminationMessagePolicy: FallbackToLogsOnError
              env:
                - name: SVC_NAME
                  value: job-123456-ag
                - name: NAMESPACE
                  value: "default"
                - {"name":"AWS_REGION","value":"us-west-2"}
                - {"name":"INSTANCE_TYPE","value":"ml.p5.48xlarge"}
                - {"name":"X_AMZ_SOURCE_ACCOUNT","value":"\u003caccount\u003e"}
              resources:
                requests: {"nvidia.com/gpu":8,"vpc.amazonaws.com/efa":32}
                limits: {"nvidia.com/gpu":8,"vpc.amazonaws.com/efa":32}
              securityContext:
                capabilities:
                  add: [IPC_LOCK]
              volumeMounts:
                - {name: recipe, mountPath: /config, readOnly: true}
                - {name: main, mountPath: /sagemaker/fsx/main}
                - {name: outputs, mountPath: /sagemaker/fsx/output_artifacts}
                - {name: logs, mountPath: /var/log/aws/clusters}
                - {name: nvme, mountPath: /tmp}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: recipe
              configMap:
                name: job-123456
                items:
                  - {key: job-123456-ag.yaml, path: config.yaml}
            - {name: init, hostPath: {path: /sagemaker/fsx/init, type: DirectoryOrCreate}}
            - {name: main, hostPath: {path: /sagemaker/fsx/main, type: DirectoryOrCreate}}
            - {name: outputs, hostPath: {path: /sagemaker/fsx/output_artifacts, type: DirectoryOrCreate}}
            - {name: logs, hostPath: {path: /var/log/aws/clusters, type: DirectoryOrCreate}}
            - {name: nvme, hostPath: {path: /opt/dlami/nvme, type: DirectoryOrCreate}}
            - {name: cluster-certificate, hostPath: {path: /etc/kubernetes/pki/ca.crt, type: File}}
            - {name: shm, emptyDir: {medium: Memory}}
    Worker:
      replicas: 1
      restartPolicy: ExitCode
      template:
        metadata:
          labels: {"hyperlaunch/job":"job-123456"}
        spec:
          affinity: {"nodeAffinity":{"requiredDuringSchedulingIgnoredDuringExecution":{"nodeSelectorTerms":[{"matchExpressions":[{"key":"sagemaker.amazonaws.com/instance-group-type","operator":"In","values":["Restricted"]},{"key":"node.kubernetes.io/instance-type","operator":"In","values":["p5.48xlarge","ml.p5.48xlarge"]}]}]}}}
          tolerations: [{"effect":"NoSchedule","key":"nvidia.com/gpu","operator":"Exists"},{"effect":"NoSchedule","key":"sagemaker.amazonaws.com/RestrictedNode","operator":"Equal","value":"Worker"}]
          initContainers:
            - name: init-container
              image: "176779409107.dkr.ecr.us-west-2.amazonaws.com/init-container-repo:latest"
              imagePullPolicy: Always
              env:
                - name: SVC_NAME
                  value: job-123456-ag
                - name: NAMESPACE
                  value: "default"
                - {"name":"AWS_REGION","value":"us-west-2"}
                - {"name":"INSTANCE_TYPE","value":"ml.p5.48xlarge"}
                - {"name":"X_AMZ_SOURCE_ACCOUNT","value":"\u003caccount\u003e"}
              volumeMounts:
                - {name: recipe, mountPath: /config, readOnly: true}
                - {name: init, mountPath: /sagemaker/fsx/init}
                - {name: logs, mountPath: /var/log/aws/clusters}
                - {name: cluster-certificate, mountPath: /etc/kubernetes/pki/ca.crt, readOnly: true}
          containers:
            - name: pytorch
              image: "176779409107.dkr.ecr.us-west-2.amazonaws.com/nova-fine-tune-repo:SMHP-PPO-TRT-latest"
              imagePullPolicy: Always
              terminationMessagePolicy: FallbackToLogsOnError
              env:
                - name: SVC_NAME
                  value: job-123456-ag
                - name: NAMESPACE
                  value: "default"
                - {"name":"AWS_REGION","value":"us-west-2"}
                - {"name":"INSTANCE_TYPE","value":"ml.p5.48xlarge"}
                - {"name":"X_AMZ_SOURCE_ACCOUNT","value":"\u003caccount\u003e"}
              resources:
                requests: {"nvidia.com/gpu":8,"vpc.amazonaws.com/efa":32}
                limits: {"nvidia.com/gpu":8,"vpc.amazonaws.com/efa":32}
              securityContext:
                capabilities:
                  add: [IPC_LOCK]
              volumeMounts:
                - {name: recipe, mountPath: /config, readOnly: true}
                - {name: main, mountPath: /sagemaker/fsx/main}
                - {name: outputs, mountPath: /sagemaker/fsx/output_artifacts}
                - {name: logs, mountPath: /var/log/aws/clusters}
                - {name: nvme, mountPath: /tmp}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: recipe
              configMap:
                name: job-123456
                items:
                  - {key: job-123456-ag.yaml, path: config.yaml}
            - {name: init, hostPath: {path: /sagemaker/fsx/init, type: DirectoryOrCreate}}
            - {name: main, hostPath: {path: /sagemaker/fsx/main, type: DirectoryOrCreate}}
            - {name: outputs, hostPath: {path: /sagemaker/fsx/output_artifacts, type: DirectoryOrCreate}}
            - {name: logs, hostPath: {path: /var/log/aws/clusters, type: DirectoryOrCreate}}
            - {name: nvme, hostPath: {path: /opt/dlami/nvme, type: DirectoryOrCreate}}
            - {name: cluster-certificate, hostPath: {path: /etc/kubernetes/pki/ca.crt, type: File}}
            - {name: shm, emptyDir: {medium: Memory}}
---
# Source: hyperlaunch-nova/templates/pytorchjobs.yaml
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: job-123456-at
  namespace: "default"
  labels: {"hyperlaunch/job":"job-123456"}
spec:
  runPolicy:
    cleanPodPolicy: Running
    backoffLimit: 10
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: ExitCode
      template:
        metadata:
          labels: {"hyperlaunch/job":"job-123456"}
        spec:
          affinity: {"nodeAffinity":{"requiredDuringSchedulingIgnoredDuringExecution":{"nodeSelectorTerms":[{"matchExpressions":[{"key":"sagemaker.amazonaws.com/instance-group-type","operator":"In","values":["Restricted"]},{"key":"node.kubernetes.io/instance-type","operator":"In","values":["p5.48xlarge","ml.p5.48xlarge"]}]}]}}}
          tolerations: [{"effect":"NoSchedule","key":"nvidia.com/gpu","operator":"Exists"},{"effect":"NoSchedule","key":"sagemaker.amazonaws.com/RestrictedNode","operator":"Equal","value":"Worker"}]
          initContainers:
            - name: init-container
              image: "176779409107.dkr.ecr.us-west-2.amazonaws.com/init-container-repo:latest"
              imagePullPolicy: Always
              env:
                - name: SVC_NAME
                  value: job-123456-at
                - name: NAMESPACE
                  value: "default"
                - {"name":"AWS_REGION","value":"us-west-2"}
                - {"name":"INSTANCE_TYPE","value":"ml.p5.48xlarge"}
                - {"name":"X_AMZ_SOURCE_ACCOUNT","value":"\u003caccount\u003e"}
              volumeMounts:
                - {name: recipe, mountPath: /config, readOnly: true}
                - {name: init, mountPath: /sagemaker/fsx/init}
                - {name: logs, mountPath: /var/log/aws/clusters}
                - {name: cluster-certificate, mountPath: /etc/kubernetes/pki/ca.crt, readOnly: true}
          containers:
            - name: pytorch
              image: "176779409107.dkr.ecr.us-west-2.amazonaws.com/nova-fine-tune-repo:SMHP-PPO-TRAIN-latest"
              imagePullPolicy: Always
              terminationMessagePolicy: FallbackToLogsOnError
              env:
                - name: SVC_NAME
                  value: job-123456-at
                - name: NAMESPACE
                  value: "default"
                - {"name":"AWS_REGION","value":"us-west-2"}
                - {"name":"INSTANCE_TYPE","value":"ml.p5.48xlarge"}
                - {"name":"X_AMZ_SOURCE_ACCOUNT","value":"\u003caccount\u003e"}
              resources:
                requests: {"nvidia.com/gpu":8,"vpc.amazonaws.com/efa":32}
                limits: {"nvidia.com/gpu":8,"vpc.amazonaws.com/efa":32}
              securityContext:
                capabilities:
                  add: [IPC_LOCK]
              volumeMounts:
                - {name: recipe, mountPath: /config, readOnly: true}
                - {name: main, mountPath: /sagemaker/fsx/main}
                - {name: outputs, mountPath: /sagemaker/fsx/output_artifacts}
                - {name: logs, mountPath: /var/log/aws/clusters}
                - {name: nvme, mountPath: /tmp}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: recipe
              configMap:
                name: job-123456
                items:
                  - {key: job-123456-at.yaml, path: config.yaml}
            - {name: init, hostPath: {path: /sagemaker/fsx/init, type: DirectoryOrCreate}}
            - {name: main, hostPath: {path: /sagemaker/fsx/main, type: DirectoryOrCreate}}
            - {name: outputs, hostPath: {path: /sagemaker/fsx/output_artifacts, type: DirectoryOrCreate}}
            - {name: logs, hostPath: {path: /var/log/aws/clusters, type: DirectoryOrCreate}}
            - {name: nvme, hostPath: {path: /opt/dlami/nvme, type: DirectoryOrCreate}}
            - {name: cluster-certificate, hostPath: {path: /etc/kubernetes/pki/ca.crt, type: File}}
            - {name: shm, emptyDir: {medium: Memory}}
    Worker:
      replicas: 1
      restartPolicy: ExitCode
      template:
        metadata:
          labels: {"hyperlaunch/job":"job-123456"}
        spec:
          affinity: {"nodeAffinity":{"requiredDuringSchedulingIgnoredDuringExecution":{"nodeSelectorTerms":[{"matchExpressions":[{"key":"sagemaker.amazonaws.com/instance-group-type","operator":"In","values":["Restricted"]},{"key":"node.kubernetes.io/instance-type","operator":"In","values":["p5.48xlarge","ml.p5.48xlarge"]}]}]}}}
          tolerations: [{"effect":"NoSchedule","key":"nvidia.com/gpu","operator":"Exists"},{"effect":"NoSchedule","key":"sagemaker.amazonaws.com/RestrictedNode","operator":"Equal","value":"Worker"}]
          initContainers:
            - name: init-container
              image: "176779409107.dkr.ecr.us-west-2.amazonaws.com/init-container-repo:latest"
              imagePullPolicy: Always
              env:
                - name: SVC_NAME
                  value: job-123456-at
                - name: NAMESPACE
                  value: "default"
                - {"name":"AWS_REGION","value":"us-west-2"}
                - {"name":"INSTANCE_TYPE","value":"ml.p5.48xlarge"}
                - {"name":"X_AMZ_SOURCE_ACCOUNT","value":"\u003caccount\u003e"}
              volumeMounts:
                - {name: recipe, mountPath: /config, readOnly: true}
                - {name: init, mountPath: /sagemaker/fsx/init}
                - {name: logs, mountPath: /var/log/aws/clusters}
                - {name: cluster-certificate, mountPath: /etc/kubernetes/pki/ca.crt, readOnly: true}
          containers:
            - name: pytorch
              image: "176779409107.dkr.ecr.us-west-2.amazonaws.com/nova-fine-tune-repo:SMHP-PPO-TRAIN-latest"
              imagePullPolicy: Always
              terminationMessagePolicy: FallbackToLogsOnError
              env:
                - name: SVC_NAME
                  value: job-123456-at
                - name: NAMESPACE
                  value: "default"
                - {"name":"AWS_REGION","value":"us-west-2"}
                - {"name":"INSTANCE_TYPE","value":"ml.p5.48xlarge"}
                - {"name":"X_AMZ_SOURCE_ACCOUNT","value":"\u003caccount\u003e"}
              resources:
                requests: {"nvidia.com/gpu":8,"vpc.amazonaws.com/efa":32}
                limits: {"nvidia.com/gpu":8,"vpc.amazonaws.com/efa":32}
              securityContext:
                capabilities:
                  add: [IPC_LOCK]
              volumeMounts:
                - {name: recipe, mountPath: /config, readOnly: true}
                - {name: main, mountPath: /sagemaker/fsx/main}
                - {name: outputs, mountPath: /sagemaker/fsx/output_artifacts}
                - {name: logs, mountPath: /var/log/aws/clusters}
                - {name: nvme, mountPath: /tmp}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: recipe
              configMap:
                name: job-123456
                items:
                  - {key: job-123456-at.yaml, path: config.yaml}
            - {name: init, hostPath: {path: /sagemaker/fsx/init, type: DirectoryOrCreate}}
            - {name: main, hostPath: {path: /sagemaker/fsx/main, type: DirectoryOrCreate}}
            - {name: outputs, hostPath: {path: /sagemaker/fsx/output_artifacts, type: DirectoryOrCreate}}
            - {name: logs, hostPath: {path: /var/log/aws/clusters, type: DirectoryOrCreate}}
            - {name: nvme, hostPath: {path: /opt/dlami/nvme, type: DirectoryOrCreate}}
            - {name: cluster-certificate, hostPath: {path: /etc/kubernetes/pki/ca.crt, type: File}}
            - {name: shm, emptyDir: {medium: Memory}}
