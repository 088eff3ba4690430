package controlplane

import (
	"cmp"
	"fmt"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
)

const (
	defaultFactory    = "envoy.grpc_credentials.default"
	fileBasedMetadata = "envoy.grpc_credentials.file_based_metadata"
)

func (d *Dialer) compileGoogleGRPC(s compile.Scope, service *corev3.GrpcService) *Service {
	cfg, at := service.GetGoogleGrpc(), s.Field("google_grpc")
	target, ok := compileTarget(at.Field("target_uri"), cfg.GetTargetUri())
	if !ok {
		return nil
	}
	compiled := d.newService(fmt.Sprintf("target %q", cfg.GetTargetUri()))
	c := &channel{
		service:  compiled,
		target:   target,
		args:     compileChannelArgs(at.Field("channel_args").Field("args"), cfg.GetChannelArgs().GetArgs()),
		metadata: metadata.MD{},
		stats:    d.opts.Stats.Sub("grpc").Labelled("envoy_google_grpc_client_prefix", cfg.GetStatPrefix()),
	}
	entries := compileMetadata(s.Field("initial_metadata"), service.GetInitialMetadata())
	for i, entry := range entries {
		entryAt := s.Field("initial_metadata").Index(i)
		checkGRPCKey(entryAt.Field("key"), entry.key)
		if !isBinary(entry.key) && !isPrintable(entry.value) {
			entryAt.Field("value").Fail("google_grpc sends printable ASCII only", "remove the rest, or end the key in -bin")
		}
		c.metadata.Set(entry.key, entry.value)
	}
	c.tokens = d.compileCallCredentials(at, cfg, c.metadata)
	c.compileSecurity(at, cfg)
	if d.callouts {
		// Marshalling fails only on invalid UTF-8, which decoding has refused.
		key, _ := proto.MarshalOptions{Deterministic: true}.Marshal(cfg)
		c.sharedAs = string(key)
	}

	compiled.conn, compiled.own = c, credentialsAmong(entries)
	if len(compiled.own) > 0 && c.tls == nil && !target.isLocal() {
		s.Field("initial_metadata").Warn("a token in it crosses the network in plaintext; set channel_credentials.ssl_credentials")
	}
	for _, token := range c.tokens {
		own := tokenCredential(token.from)
		own.exchange = token.exchange
		compiled.own = append(compiled.own, own)
	}
	if c.tls != nil {
		compiled.own = append(compiled.own, c.tls.credentials()...)
	}
	return compiled
}

// compileSecurity chooses between TLS and plaintext, and keeps tokens off the network in the latter.
func (c *channel) compileSecurity(s compile.Scope, cfg *corev3.GrpcService_GoogleGrpc) {
	factory := cmp.Or(cfg.GetCredentialsFactoryName(), defaultFactory)
	if factory != defaultFactory && factory != fileBasedMetadata {
		s.Field("credentials_factory_name").Failf("leave it out, or write "+fileBasedMetadata, "factory %q is not supported", factory)
	}
	const useTLS = "set channel_credentials.ssl_credentials, or make target_uri a loopback address or a Unix socket"
	switch security, at := cfg.GetChannelCredentials(), s.Field("channel_credentials"); {
	case security.GetSslCredentials() != nil:
		c.tls = compileTLS(at.Field("ssl_credentials"), security.GetSslCredentials())
	case security.GetGoogleDefault() != nil:
		// The walk has refused it.
	case c.target.isLocal():
		c.localOnly = len(c.tokens) > 0 || security.GetLocalCredentials() != nil
	case security.GetLocalCredentials() != nil:
		at.Field("local_credentials").Fail("the target is not on this machine", useTLS)
	case factory == fileBasedMetadata:
		s.Warn("there are no channel_credentials, so TLS is used with the system's roots, as Envoy does for this credentials_factory_name")
		c.tls = new(channelTLS)
	case len(c.tokens) > 0:
		s.Field("call_credentials").Fail("the token would cross the network in plaintext", useTLS)
	}
}
