apiVersion: v2
name: hyperlaunch-nova
description: One Amazon Nova job on a restricted instance group
version: 1.0.0
