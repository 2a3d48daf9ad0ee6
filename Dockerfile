FROM python:3.11-slim

# Match the owner of the project folder that is mounted, so that outputs are theirs.
ARG UID=1000
RUN useradd --uid "$UID" --create-home domainbridge \
    && install -d -o domainbridge /data /project

COPY . /source
RUN pip install --no-cache-dir /source && rm -r /source

ENV DOMAINBRIDGE_HOME=/data/domainbridge \
    HF_HOME=/data/huggingface \
    PREFECT_HOME=/data/prefect \
    DO_NOT_TRACK=1 \
    PYTHONUNBUFFERED=1
USER domainbridge
WORKDIR /project
CMD ["domainbridge", "serve"]
