MODULE := github.com/sendling/sendling

.PHONY: build test race lint bench soak generate

build: ## bin/sendling, statically linked
	CGO_ENABLED=0 go build -trimpath -o bin/sendling ./cmd/sendling

test:
	go test ./...

race:
	go test -race ./...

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
