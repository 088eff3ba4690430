# docker build --build-arg VERSION="$(git describe --tags --always)" -t sendling .
FROM --platform=$BUILDPLATFORM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETOS
ARG TARGETARCH
ARG VERSION
RUN GOOS=$TARGETOS GOARCH=$TARGETARCH make build
RUN install -D bin/sendling /image/usr/local/bin/sendling \
 && ln -s sendling /image/usr/local/bin/envoy \
 && install -D -m 0644 /etc/ssl/certs/ca-certificates.crt /image/etc/ssl/certs/ca-certificates.crt \
 && install -D -m 0644 LICENSE /image/usr/share/doc/sendling/LICENSE \
 && GOOS=$TARGETOS GOARCH=$TARGETARCH scripts/notices >/image/usr/share/doc/sendling/THIRD-PARTY-LICENSES \
 && install -d /image/etc/envoy \
 && install -d -m 1777 /image/tmp

FROM scratch
COPY --from=build /image/ /
ENV PATH=/usr/local/bin
# The user and the default arguments are those of Envoy's image.
USER 101:101
ENTRYPOINT ["/usr/local/bin/sendling"]
CMD ["-c", "/etc/envoy/envoy.yaml"]
