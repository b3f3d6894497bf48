apiVersion: v2
name: chiasm
description: A server for vision-language models, split by modality
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
