# ROLLSERVE_API_KEY=my-secret docker compose -f deploy/compose.yaml up
services:
  rollserve:
    build:
      context: ..
      args:
        TORCH_INDEX: ${TORCH_INDEX:-}
    image: rollserve
    environment:
      HF_MODEL_ID: ${HF_MODEL_ID:-HuggingFaceTB/SmolLM2-360M-Instruct}
      ROLLSERVE_API_KEY: ${ROLLSERVE_API_KEY:?set it to the key that clients will send}
      SERVING_REQUEST_LOG: json
    ports:
      - 127.0.0.1:8080:8080
    volumes:
      - cache:/tmp/.cache
    init: true
    restart: unless-stopped
    stop_grace_period: 30s

volumes:
  cache:
