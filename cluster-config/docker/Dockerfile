# From the repository's root:
#
#   docker build --file cluster-config/docker/Dockerfile --tag greenroom .

FROM rust:1.95-slim-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release --bin greenroom \
    && cluster-config/docker/root.sh target/release/greenroom /image

# From here on, the same as Dockerfile.host.
FROM scratch
COPY --from=build /image/root /
COPY --from=build --chown=65532:65532 /image/volume /var/lib/greenroom
ENV GREENROOM_NODE_DATA_DIR=/var/lib/greenroom/data \
    GREENROOM_NODE_LISTEN=0.0.0.0:7101 \
    GREENROOM_HTTP_LISTEN=0.0.0.0:8101
USER 65532:65532
WORKDIR /var/lib/greenroom
EXPOSE 7101/tcp 7101/udp 8101/tcp
HEALTHCHECK --interval=5s --timeout=5s --start-period=60s CMD ["/usr/bin/greenroom", "ready"]
ENTRYPOINT ["/usr/bin/greenroom"]
CMD ["node"]
