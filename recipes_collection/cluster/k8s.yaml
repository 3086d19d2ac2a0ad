type: k8s
