# An image for SageMaker and for anyone who ran DJL's: `serve`, port 8080, the model in /opt/ml/model.
#
#   docker build -t rollserve --build-arg TORCH_INDEX=<PyTorch's index of CPU builds> .
#   docker build -t rollserve:cuda --build-arg DEVICE=cuda [--build-arg TORCH_INDEX=<its index for your CUDA>] .
ARG DEVICE=cpu
# Any Debian with Python 3.11 or later, its headers and pip.
ARG BASE=python:3.11-slim

FROM $BASE AS cpu

# torch brings CUDA's libraries. Triton compiles at run time, with a C compiler and the base's Python.h.
FROM cpu AS cuda
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists/*
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM $DEVICE
# Without TORCH_INDEX, torch's default build is for CUDA 13. That needs a new driver, and is gigabytes in a CPU image.
ARG TORCH_INDEX=
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch==2.13.0

COPY pyproject.toml README.md LICENSE /src/
COPY protocol /src/protocol
COPY frontend /src/frontend
COPY djl_python /src/djl_python
RUN pip install --no-cache-dir '/src[audio,onnx,otel,s3]' \
    && rm -r /src \
    && useradd --create-home --uid 1000 djl \
    && mkdir -p /opt/ml/model

COPY docker /opt/djl
# Compiled kernels fit only the model of CPU that builds the image. On any other, the first start compiles its own.
RUN ROLLSERVE_CACHE_DIR=/tmp/warm /opt/djl/warm && mv /tmp/warm/kernels /opt/djl && chmod -R a+rX /opt/djl/kernels \
    && rm -r /tmp/warm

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
