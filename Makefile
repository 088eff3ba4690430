MODULE := github.com/sendling/sendling

VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null)
BINARY = bin/sendling
DIST = dist
PLATFORMS = linux/amd64 linux/arm64 darwin/amd64 darwin/arm64 windows/amd64

.PHONY: build dist test race lint bench soak generate

build: ## bin/sendling, statically linked; the image and the archives are built by this too
	CGO_ENABLED=0 go build -trimpath -ldflags '-s -w -X $(MODULE)/internal/version.stamp=$(VERSION)' -o $(BINARY) ./cmd/sendling

dist: build ## archives and checksums in dist/; needs git and GNU tar
	scripts/dist '$(BINARY)' '$(DIST)' '$(VERSION)' $(PLATFORMS)

test:
	go test ./...

race:
	go test -race ./...

FUZZ ?= Fuzz
FUZZTIME ?= 5m

# `go test -fuzz` would instrument every dependency, which takes minutes to compile and slows each run.
.PHONY: fuzz
fuzz: ## every fuzz target whose PACKAGE:NAME matches FUZZ, for FUZZTIME each
	@targets=$$(grep -r --include='*_test.go' '^func Fuzz' . | sed 's|/[^/]*:func \([A-Za-z0-9]*\).*|:\1|' | grep -E '$(FUZZ)') || \
		{ echo 'no fuzz target matches $(FUZZ)' >&2; exit 1; }; \
	for target in $$targets; do \
		echo "$$target" && \
		go test -c -o bin/fuzz.test -gcflags='$(MODULE)/...=-d=libfuzzer -dwarf=false' "$${target%:*}" && \
		(cd "$${target%:*}" && '$(CURDIR)/bin/fuzz.test' -test.run='^$$' -test.fuzz="^$${target#*:}$$" -test.fuzztime=$(FUZZTIME) \
			-test.fuzzminimizetime=20x -test.fuzzcachedir="$(CURDIR)/bin/fuzz/$${target%:*}" $(FUZZFLAGS)) || exit 1; \
	done

lint: ## needs golangci-lint 2
	go vet ./...
	golangci-lint run ./...

bench: ## needs haproxy and nginx
	go run ./bench

SOAK ?= 10m
SOAK_SEED ?= 1

soak: ## load under faults for SOAK, on Linux; each of its waits has a bound of its own
	go test ./e2e -run '^TestSoak$$' -v -count=1 -timeout 0 -soak $(SOAK) -soak-seed $(SOAK_SEED)

generate: ## the code of all protos, which needs protoc, and docs/compatibility.md
	GOBIN=$(CURDIR)/bin go install google.golang.org/protobuf/cmd/protoc-gen-go
	go run ./api/internal/descriptors > bin/envoy.pb
	protoc --plugin=bin/protoc-gen-go --descriptor_set_in=bin/envoy.pb -I sendling=api --go_out=. --go_opt=module=$(MODULE) \
		$(patsubst api/%,sendling/%,$(wildcard api/*/*/*.proto))
	protoc --plugin=bin/protoc-gen-go --descriptor_set_in=bin/envoy.pb -I sendling/internal=internal --go_out=. --go_opt=module=$(MODULE) \
		$(addprefix sendling/,$(wildcard internal/mesh/*pb/*.proto internal/istio/istiopb/*.proto internal/istio/istiopb/*/*.proto))
	go test ./proxy -run TestCompatibilityPage -update
	go test ./internal/shortfile -run TestTheSchemaIsCurrent -update
