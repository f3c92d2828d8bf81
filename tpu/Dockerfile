# From the checkout's root: docker build --file tpu/Dockerfile --tag IMAGE .
FROM python:3.12-slim
RUN apt-get update && apt-get install --yes --no-install-recommends bubblewrap && rm -r /var/lib/apt/lists/*
COPY . /jaxrl_llm
WORKDIR /jaxrl_llm
RUN pip install --no-cache-dir '.[tpu]'
