apiVersion: 1
providers:
  - {name: chiasm, type: file, options: {path: /dashboards}}
