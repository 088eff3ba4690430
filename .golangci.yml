version: "2"

run:
  tests: true

formatters:
  enable: [gofmt, gci]
  settings:
    gci:
      sections: [standard, default, localmodule]

linters:
  disable:
    - govet # `make lint` runs `go vet` itself.
  enable:
    - depguard
    - errorlint
    - gochecknoinits
    - gocritic
    - misspell
    - nolintlint
    - revive
    - unconvert
    - usetesting
  exclusions:
    presets: [std-error-handling]
    rules:
      # Stock Envoy configuration uses fields that its protos mark as deprecated.
      - linters: [staticcheck]
        text: "SA1019: .*Marked as deprecated in (envoy|xds)/"
  settings:
    nolintlint:
      require-explanation: true
      require-specific: true
    depguard:
      # Imports point one way: cmd, proxy, config, internal/filters, the rest of internal, message.
      rules:
        message:
          files: ["**/internal/message/**", "!$test"]
          deny:
            - {pkg: github.com/sendling/sendling, desc: message imports nothing of ours}
        internal:
          files: ["**/internal/**", "!**/internal/filters/**", "!**/cmd/**", "!**/e2e/**", "!**/bench/**"]
          deny:
            - {pkg: github.com/sendling/sendling/internal/filters, desc: filters build on the rest of internal}
            - {pkg: github.com/sendling/sendling/config, desc: config builds on internal}
            - {pkg: github.com/sendling/sendling/proxy, desc: proxy builds on internal}
        filters:
          files: ["**/internal/filters/**"]
          deny:
            - {pkg: github.com/sendling/sendling/config, desc: config builds on filters}
            - {pkg: github.com/sendling/sendling/proxy, desc: proxy builds on filters}
        config:
          files: ["**/config/**", "!$test"]
          deny:
            - {pkg: github.com/sendling/sendling/proxy, desc: proxy builds on config}
        fetchers:
          files: ["**/internal/secret/**", "**/internal/jwks/**", "**/internal/xds/**"]
          deny:
            - {pkg: github.com/sendling/sendling/internal/cluster, desc: take a message.Handler instead}
        data-path:
          files:
            - "**/internal/codec/**"
            - "**/internal/cluster/**"
            - "**/internal/listener/**"
            - "**/internal/manager/**"
            - "!$test"
          deny:
            - {pkg: net/http/httputil, desc: our own codecs carry proxied traffic}
        logging:
          files: ["$all"]
          deny:
            - {pkg: log$, desc: use the log/slog logger that you were handed}

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
