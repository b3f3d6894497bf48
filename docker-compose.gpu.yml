# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build --wait
services:
  vision-encoder:
    image: chiasm-encoder:0.1.0-cuda
    build: {args: {TORCH: cu130}}
    environment:
      CHIASM_DEVICE: cuda
      CHIASM_DTYPE: ${CHIASM_DTYPE:-bfloat16}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${ENCODER_GPU:-0}"], capabilities: [gpu]}]

  llm-decoder:
    image: chiasm-decoder:0.1.0-cuda
    build: {args: {TORCH: cu130}}
    environment:
      CHIASM_DEVICE: cuda
      CHIASM_DTYPE: ${CHIASM_DTYPE:-bfloat16}
      CHIASM_MEMORY_FRACTION: ${DECODER_MEMORY_FRACTION:-0.8}  # the rest is for the encoders' batches
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${DECODER_GPU:-0}"], capabilities: [gpu]}]
    depends_on:
      vision-encoder: {condition: service_healthy}  # the KV pool takes the memory that is left
