# docker build -t jaxserve .
# docs/deploying.md says how to run it.
ARG BASE=python:3.13-slim
FROM ${BASE}

# The CPU kernels are built on first use, for the CPU that runs them.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

# JAX's CUDA wheels bring their libraries, so the host needs only NVIDIA's driver.
ARG EXTRAS=cuda,otel
COPY pyproject.toml README.md /source/
COPY jaxserve /source/jaxserve
COPY pallas_kernels /source/pallas_kernels
RUN pip install --no-cache-dir "/source[${EXTRAS}]" && rm -rf /source

RUN useradd --uid 1000 --create-home jaxserve && install -d -o jaxserve -g jaxserve /cache
USER 1000
ENV HF_HOME=/cache/huggingface JAXSERVE_CACHE_DIR=/cache/jaxserve
VOLUME /cache

EXPOSE 8000
ENTRYPOINT ["jaxserve"]
CMD ["--help"]
