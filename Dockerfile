# An image for SageMaker and for anyone who ran DJL's: `serve`, port 8080, the model in /opt/ml/model.
#
#   docker build -t rollserve --build-arg TORCH_INDEX=<PyTorch's index of CPU builds> .
#   docker build -t rollserve:cuda --build-arg DEVICE=cuda .
ARG DEVICE=cpu

FROM python:3.11-slim AS cpu

# torch's default build brings CUDA's libraries. Its GPU kernels need a C compiler at run time.
FROM cpu AS cuda
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists/*
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM $DEVICE
# Without TORCH_INDEX a CPU image works too, but carries gigabytes of CUDA libraries.
ARG TORCH_INDEX=
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch==2.13.0

COPY pyproject.toml README.md LICENSE /src/
COPY protocol /src/protocol
COPY frontend /src/frontend
COPY djl_python /src/djl_python
RUN pip install --no-cache-dir '/src[audio,onnx,s3]' \
    && rm -r /src \
    && useradd --create-home --uid 1000 djl \
    && mkdir -p /opt/ml/model

COPY docker /opt/djl

ENV MODEL_SERVER_HOME=/opt/djl \
    MODEL_LOADING_TIMEOUT=1200 \
    PREDICT_TIMEOUT=240 \
    HF_HOME=/tmp/.cache/huggingface \
    DJL_CACHE_DIR=/tmp/.cache/rollserve

LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true \
      com.amazonaws.sagemaker.capabilities.multi-models=true

# SageMaker expects root, which owns /opt/ml. Elsewhere you can run it with `--user djl`.
WORKDIR /opt/djl
EXPOSE 8080
HEALTHCHECK --start-period=20m CMD ["/opt/djl/healthcheck"]
ENTRYPOINT ["/opt/djl/entrypoint"]
CMD ["serve"]
