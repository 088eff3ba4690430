package controlplane

import (
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// RequestMetadata is gRPC metadata that may refer to the request on whose behalf a call is made.
type RequestMetadata []requestEntry

type requestEntry struct {
	key string
	// template is nil for a binary value.
	template *format.Template
	binary   string
}

// GRPCForRequests is [Dialer.GRPC] for a caller that gives each call the metadata that is returned.
func (d *Dialer) GRPCForRequests(s compile.Scope, cfg *corev3.GrpcService) (*Service, RequestMetadata) {
	var varying RequestMetadata
	fixed := proto.CloneOf(cfg)
	for i, entry := range fixed.GetInitialMetadata() {
		if !isBinary(strings.ToLower(entry.GetKey())) && refersToRequest(entry.GetValue()) {
			template := format.Compile(s.Field("initial_metadata").Index(i).Field("value"), entry.GetValue())
			varying = append(varying, requestEntry{key: strings.ToLower(entry.GetKey()), template: template})
			entry.Value = ""
		}
	}
	return d.GRPC(s, fixed), varying
}

// CompileRequestMetadata compiles the list at s.
func CompileRequestMetadata(s compile.Scope, list []*corev3.HeaderValue) (compiled RequestMetadata) {
	for i, cfg := range list {
		entry := requestEntry{key: compileMetadataKey(s.Index(i).Field("key"), cfg.GetKey()), binary: cfg.GetValue()}
		checkGRPCKey(s.Index(i).Field("key"), entry.key)
		if !isBinary(entry.key) {
			entry.template = format.Compile(s.Index(i).Field("value"), cfg.GetValue())
		}
		compiled = append(compiled, entry)
	}
	return compiled
}

// Set puts the entries in md, in place of any of the same key.
func (m RequestMetadata) Set(md metadata.MD, in format.Input) {
	for _, entry := range m {
		value := entry.binary
		if entry.template != nil {
			text, _ := entry.template.Header(in)
			value = Printable(text)
		}
		md.Set(entry.key, value)
	}
}

// Printable returns text as a value of metadata. grpc-go fails a call for anything but
// printable ASCII, and a client must not be able to make a call fail.
func Printable(text string) string {
	return strings.TrimSpace(strings.Map(func(r rune) rune {
		if r < ' ' || r > '~' {
			return '!'
		}
		return r
	}, text))
}
