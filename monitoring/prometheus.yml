# For Compose. The labels are those that the chart's PodMonitor gives on Kubernetes.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [/monitoring/alerts.yaml]

scrape_configs:
  - job_name: chiasm-gateway
    dns_sd_configs: [{names: [gateway], type: A, port: 8000, refresh_interval: 5s}]
    relabel_configs: &namespace [{target_label: namespace, replacement: chiasm}]
  - job_name: chiasm-encoder
    dns_sd_configs: [{names: [vision-encoder], type: A, port: 8001, refresh_interval: 5s}]
    relabel_configs: *namespace
  - job_name: chiasm-decoder
    dns_sd_configs: [{names: [llm-decoder], type: A, port: 8002, refresh_interval: 5s}]
    relabel_configs: *namespace
