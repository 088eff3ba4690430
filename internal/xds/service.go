package xds

import (
	"cmp"
	"encoding/base64"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"golang.org/x/net/http/httpguts"
	"google.golang.org/grpc"

	"github.com/sendling/sendling/internal/backoff"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/controlplane/grpcconn"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// service is a compiled GrpcService.
type service struct {
	name    string
	connect func() grpc.ClientConnInterface
	backOff backoff.Policy
}

func (s *service) String() string { return s.name }

func (c *Client) compileService(s compile.Scope, cfg *corev3.GrpcService) *service {
	target, at := cfg.GetEnvoyGrpc(), s.Field("envoy_grpc")
	if target == nil {
		// The walk has refused any other target, and a missing one.
		return nil
	}
	cluster := target.GetClusterName()
	c.opts.Clusters.Require(at.Field("cluster_name"), cluster)
	opts := grpcconn.Options{
		Cluster:        cluster,
		Authority:      cmp.Or(target.GetAuthority(), cluster),
		MaxMessageSize: int64(target.GetMaxReceiveMessageLength().GetValue()),
	}
	if !target.GetSkipEnvoyHeaders() {
		opts.Header.Add("x-envoy-internal", "true")
	}
	for i, entry := range cfg.GetInitialMetadata() {
		opts.Header.SetField(compileMetadata(s.Field("initial_metadata").Index(i), entry))
	}
	return &service{
		name:    fmt.Sprintf("cluster %q", cluster),
		connect: func() grpc.ClientConnInterface { return grpcconn.New(c.opts.Clusters.Handler(cluster), opts) },
		backOff: compileBackOff(at.Field("retry_policy"), target.GetRetryPolicy()),
	}
}

func compileMetadata(s compile.Scope, entry *corev3.HeaderValue) message.Field {
	name := compile.HeaderName(s.Field("key"), entry.GetKey())
	if slices.Contains([]string{"host", "te", "content-type"}, name) {
		s.Field("key").Failf("remove it; envoy_grpc.authority sets the host", "%s cannot be metadata", name)
	}
	// Metadata is often a bearer token.
	field := message.Field{Name: name, Secrecy: message.NeverIndexed}
	if strings.HasSuffix(name, "-bin") {
		field.Value = base64.RawStdEncoding.EncodeToString([]byte(entry.GetValue()))
		return field
	}
	field.Value = compileMetadataText(s.Field("value"), entry.GetValue())
	return field
}

// requestless matches those parts of a format string that start with % and need no request.
var requestless = regexp.MustCompile(`%%|%ENVIRONMENT(\([^)]*\))?(:[0-9]+)?%`)

func compileMetadataText(s compile.Scope, text string) string {
	if strings.Contains(requestless.ReplaceAllString(text, ""), "%") {
		s.Fail("it has a % that is stray or refers to a request, and a discovery stream has none",
			"write plain text, with %ENVIRONMENT(NAME)% for a variable and %% for a percent sign")
		return ""
	}
	if !httpguts.ValidHeaderFieldValue(text) {
		s.Fail("it holds a control character", "remove that, or end the key in -bin")
	}
	value, _ := format.Compile(s, text).Header(format.Input{Info: new(message.Info)})
	// A variable that was filled from a file often ends in a line break, which is a space by now.
	return strings.Trim(value, " \t")
}

func compileBackOff(s compile.Scope, cfg *corev3.RetryPolicy) backoff.Policy {
	if cfg.GetNumRetries() != nil {
		s.Field("num_retries").Harmless("a discovery stream is reopened without limit, as in Envoy")
	}
	strategy := cfg.GetRetryBackOff()
	if strategy == nil {
		return backoff.Policy{Base: 500 * time.Millisecond, Max: 30 * time.Second}
	}
	base := strategy.GetBaseInterval().AsDuration()
	policy := backoff.Policy{Base: base, Max: compile.Duration(strategy.GetMaxInterval(), 10*base)}
	if policy.Max < policy.Base {
		s.Field("retry_back_off").Field("max_interval").Fail("it is shorter than base_interval", "make it at least as long")
	}
	return policy
}
