package manager

import (
	"encoding/binary"
	"encoding/hex"
	"math/rand/v2"

	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"
	uuidv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/request_id/uuid/v3"

	"github.com/sendling/sendling/internal/buffer"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/tracing"
)

// requestIDRules say when a request is given a new x-request-id, and what tracing makes of it.
type requestIDRules struct {
	generate, preserveExternal bool
	use                        tracing.IDUse
}

func compileRequestIDRules(s compile.Scope, cfg *hcmv3.HttpConnectionManager) requestIDRules {
	var uuid uuidv3.UuidRequestIdConfig
	if packed := cfg.GetRequestIdExtension().GetTypedConfig(); packed != nil {
		compile.Unpack(s.Field("request_id_extension").Field("typed_config"), packed, &uuid)
	}
	return requestIDRules{
		generate:         compile.Bool(cfg.GetGenerateRequestId(), true),
		preserveExternal: cfg.GetPreserveExternalRequestId(),
		use: tracing.IDUse{
			HoldsReason:     compile.Bool(uuid.GetPackTraceReason(), true),
			DecidesSampling: compile.Bool(uuid.GetUseRequestIdForTraceSampling(), true),
		},
	}
}

func (r requestIDRules) apply(header *message.Header, edge bool) {
	switch {
	case !r.generate:
	case edge && !r.preserveExternal || header.Get("x-request-id") == "":
		header.Set("x-request-id", newRequestID())
	case edge:
		r.use.ForgetReason(header)
	}
}

// newRequestID returns a version 4 UUID. It has to be unique, not secret.
func newRequestID() string {
	var id [16]byte
	binary.LittleEndian.PutUint64(id[:8], rand.Uint64())
	binary.LittleEndian.PutUint64(id[8:], rand.Uint64())
	id[6], id[8] = id[6]&0x0f|0x40, id[8]&0x3f|0x80

	text := [36]byte{8: '-', 13: '-', 18: '-', 23: '-'}
	hex.Encode(text[:8], id[:4])
	hex.Encode(text[9:13], id[4:6])
	hex.Encode(text[14:18], id[6:8])
	hex.Encode(text[19:23], id[8:10])
	hex.Encode(text[24:], id[10:])
	return buffer.String(text[:])
}
