---
# Source: hyperlaunch-nova/templates/recipes.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: job-123456
  namespace: "default"
binaryData:
  job-123456.yaml: "cnVuOgogIG1vZGVsX3R5cGU6IGFtYXpvbi5ub3ZhLWxpdGUtdjE6MDozMDBrCiAgbW9kZWxfbmFtZV9vcl9wYXRoOiBub3ZhLWxpdGUvcHJvZAogIGRhdGFfczNfcGF0aDogczM6Ly9kYXRhL3RyYWluLmpzb25sCiAgb3V0cHV0X3MzX3BhdGg6IHMzOi8vZGF0YS9vdXQKICBtbGZsb3dfdHJhY2tpbmdfdXJpOiAnJwogIG1sZmxvd19leHBlcmltZW50X25hbWU6IG15LWxvcmEtZXhwZXJpbWVudAogIG1sZmxvd19ydW5fbmFtZTogbXktbG9yYS1ydW4KICBuYW1lOiBqb2ItMTIzNDU2CiAgcmVwbGljYXM6IDQKdHJhaW5pbmdfY29uZmlnOgogIG1heF9sZW5ndGg6IDMyNzY4CiAgZ2xvYmFsX2JhdGNoX3NpemU6IDY0CiAgdHJhaW5lcjoKICAgIG1heF9lcG9jaHM6IDIKICBtb2RlbDoKICAgIGhpZGRlbl9kcm9wb3V0OiAwLjAKICAgIGF0dGVudGlvbl9kcm9wb3V0OiAwLjAKICAgIGZmbl9kcm9wb3V0OiAwLjAKICAgIG9wdGltOgogICAgICBscjogMS4wZS0wNQogICAgICBuYW1lOiBkaXN0cmlidXRlZF9mdXNlZF9hZGFtCiAgICAgIGFkYW1fd19tb2RlOiB0cnVlCiAgICAgIGVwczogMS4wZS0wNgogICAgICB3ZWlnaHRfZGVjYXk6IDAuMAogICAgICBiZXRhczoKICAgICAgLSAwLjkKICAgICAgLSAwLjk5OQogICAgICBzY2hlZDoKICAgICAgICB3YXJtdXBfc3RlcHM6IDEwCiAgICAgICAgY29uc3RhbnRfc3RlcHM6IDAKICAgICAgICBtaW5fbHI6IDEuMGUtMDYKICAgIHBlZnQ6CiAgICAgIHBlZnRfc2NoZW1lOiBsb3JhCiAgICAgIGxvcmFfdHVuaW5nOgogICAgICAgIGxvcmFwbHVzX2xyX3JhdGlvOiAxNi4wCiAgICAgICAgYWxwaGE6IDEyOAogICAgICAgIGFkYXB0ZXJfZHJvcG91dDogMC4wMQo="

---
# Source: hyperlaunch-nova/templates/pytorchjobs.yaml
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: job-123456
  namespace: "default"
  labels: {"hyperlaunch/job":"job-123456","kueue.x-k8s.io/queue-name":"team"}
  annotations: {"note":"a: b"}
spec:
  runPolicy:
    cleanPodPolicy: Running
    backoffLimit: 20
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: ExitCode
      template:
        metadata:
          labels: {"hyperlaunch/job":"job-123456","kueue.x-k8s.io/queue-name":"team"}
          annotations: {"note":"a: b"}
        spec:
          affinity: {"nodeAffinity":{"requiredDuringSchedulingIgnoredDuringExecution":{"nodeSelectorTerms":[{"matchExpressions":[{"key":"sagemaker.amazonaws.com/instance-group-name","operator":"In","values":["rig"]},{"key":"sagemaker.amazonaws.com/instance-group-type","operator":"In","values":["Restricted"]},{"key":"node.kubernetes.io/instance-type","operator":"In","values":["p5.48xlarge","ml.p5.48xlarge"]}]}]}}}
          serviceAccountName: "trainer"
          tolerations: [{"effect":"NoSchedule","key":"nvidia.com/gpu","operator":"Exists"},{"effect":"NoSchedule","key":"sagemaker.amazonaws.com/RestrictedNode","operator":"Equal","value":"Worker"}]
          initContainers:
            - name: init-container
              image: "176779409107.dkr.ecr.us-west-2.amazonaws.com/init-container-repo:latest"
              imagePullPolicy: Always
              env:
                - name: SVC_NAME
                  value: job-123456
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
              image: "176779409107.dkr.ecr.us-west-2.amazonaws.com/nova-fine-tune-repo:SM-HP-SFT-latest"
              imagePullPolicy: Always
              terminationMessagePolicy: FallbackToLogsOnError
              env:
                - name: SVC_NAME
                  value: job-123456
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
                  - {key: job-123456.yaml, path: config.yaml}
            - {name: init, hostPath: {path: /sagemaker/fsx/init, type: DirectoryOrCreate}}
            - {name: main, hostPath: {path: /sagemaker/fsx/main, type: DirectoryOrCreate}}
            - {name: outputs, hostPath: {path: /sagemaker/fsx/output_artifacts, type: DirectoryOrCreate}}
            - {name: logs, hostPath: {path: /var/log/aws/clusters, type: DirectoryOrCreate}}
            - {name: nvme, hostPath: {path: /opt/dlami/nvme, type: DirectoryOrCreate}}
            - {name: cluster-certificate, hostPath: {path: /etc/kubernetes/pki/ca.crt, type: File}}
            - {name: shm, emptyDir: {medium: Memory}}
    Worker:
      replicas: 3
      restartPolicy: ExitCode
      template:
        metadata:
          labels: {"hyperlaunch/job":"job-123456","kueue.x-k8s.io/queue-name":"team"}
          annotations: {"note":"a: b"}
        spec:
          affinity: {"nodeAffinity":{"requiredDuringSchedulingIgnoredDuringExecution":{"nodeSelectorTerms":[{"matchExpressions":[{"key":"sagemaker.amazonaws.com/instance-group-name","operator":"In","values":["rig"]},{"key":"sagemaker.amazonaws.com/instance-group-type","operator":"In","values":["Restricted"]},{"key":"node.kubernetes.io/instance-type","operator":"In","values":["p5.48xlarge","ml.p5.48xlarge"]}]}]}}}
          serviceAccountName: "trainer"
          tolerations: [{"effect":"NoSchedule","key":"nvidia.com/gpu","operator":"Exists"},{"effect":"NoSchedule","key":"sagemaker.amazonaws.com/RestrictedNode","operator":"Equal","value":"Worker"}]
          initContainers:
            - name: init-container
              image: "176779409107.dkr.ecr.us-west-2.amazonaws.com/init-container-repo:latest"
              imagePullPolicy: Always
              env:
                - name: SVC_NAME
                  value: job-123456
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
              image: "176779409107.dkr.ecr.us-west-2.amazonaws.com/nova-fine-tune-repo:SM-HP-SFT-latest"
              imagePullPolicy: Always
              terminationMessagePolicy: FallbackToLogsOnError
              env:
                - name: SVC_NAME
                  value: job-123456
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
                  - {key: job-123456.yaml, path: config.yaml}
            - {name: init, hostPath: {path: /sagemaker/fsx/init, type: DirectoryOrCreate}}
            - {name: main, hostPath: {path: /sagemaker/fsx/main, type: DirectoryOrCreate}}
            - {name: outputs, hostPath: {path: /sagemaker/fsx/output_artifacts, type: DirectoryOrCreate}}
            - {name: logs, hostPath: {path: /var/log/aws/clusters, type: DirectoryOrCreate}}
            - {name: nvme, hostPath: {path: /opt/dlami/nvme, type: DirectoryOrCreate}}
            - {name: cluster-certificate, hostPath: {path: /etc/kubernetes/pki/ca.crt, type: File}}
            - {name: shm, emptyDir: {medium: Memory}}
