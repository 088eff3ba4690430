package xds

import (
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
)

// DefaultFetchTimeout is the initial_fetch_timeout of a ConfigSource that gives none.
const DefaultFetchTimeout = 15 * time.Second

// Source is a compiled ConfigSource.
type Source struct {
	// Key is equal for sources that give the same resources in the same way.
	Key string
	// FetchTimeout is how long a subscription's gate waits. Zero is forever.
	FetchTimeout time.Duration

	client    *Client
	transport transport
	// shared is nil if each subscription has a feed of its own.
	shared *feed
}

// String says where the resources come from, as in `cluster "spire"`.
func (src *Source) String() string { return src.transport.String() }

// UseADS compiles dynamic_resources.ads_config, which must precede any source that refers to it.
func (c *Client) UseADS(s compile.Scope, cfg *corev3.ApiConfigSource) {
	if cfg == nil {
		return
	}
	c.adsDeclared = true
	if cfg.GetApiType() == corev3.ApiConfigSource_REST {
		s.Field("api_type").Fail("REST cannot carry an aggregated stream", "use GRPC or DELTA_GRPC")
		return
	}
	if transport := c.compileAPI(s, cfg, true); transport != nil {
		c.ads = c.newFeed(transport)
	}
}

// Compile returns nil if cfg cannot be used, which it reports at s.
func (c *Client) Compile(s compile.Scope, cfg *corev3.ConfigSource) *Source {
	src := &Source{client: c, FetchTimeout: compile.Duration(cfg.GetInitialFetchTimeout(), DefaultFetchTimeout)}
	switch specifier := cfg.GetConfigSourceSpecifier().(type) {
	case *corev3.ConfigSource_Path:
		src.transport = &fileTransport{field: "path", config: &corev3.PathConfigSource{Path: specifier.Path}}
	case *corev3.ConfigSource_PathConfigSource:
		src.transport = &fileTransport{field: "path_config_source", config: specifier.PathConfigSource}
	case *corev3.ConfigSource_ApiConfigSource:
		src.transport = c.compileAPI(s.Field("api_config_source"), specifier.ApiConfigSource, false)
	case *corev3.ConfigSource_Ads:
		if src.shared = c.needADS(s.Field("ads")); src.shared != nil {
			src.transport = src.shared.transport
		}
	}
	if src.transport == nil {
		// The walk has refused any other source, and a missing one.
		return nil
	}
	identity := &corev3.ConfigSource{ConfigSourceSpecifier: cfg.GetConfigSourceSpecifier()}
	key, err := proto.MarshalOptions{Deterministic: true}.Marshal(identity)
	if err != nil {
		s.Fail(err.Error(), "write its text in UTF-8")
		return nil
	}
	src.Key = string(key)
	return src
}

func (c *Client) needADS(s compile.Scope) *feed {
	if !c.adsDeclared {
		s.Fail("the bootstrap has no aggregated stream", "add dynamic_resources.ads_config, or use api_config_source here")
		return nil
	}
	s.Need("")
	return c.ads
}

func (c *Client) compileAPI(s compile.Scope, cfg *corev3.ApiConfigSource, aggregated bool) transport {
	if c.opts.Node.GetId() == "" || c.opts.Node.GetCluster() == "" {
		s.Fail("a discovery server must be told the node's id and cluster",
			"add node: {id: NAME, cluster: GROUP} at the top of the bootstrap")
	}
	switch cfg.GetApiType() {
	case corev3.ApiConfigSource_REST:
		return c.compileREST(s, cfg)
	case corev3.ApiConfigSource_GRPC:
		return c.compileGRPC(s, cfg, sotw{}, aggregated)
	case corev3.ApiConfigSource_DELTA_GRPC:
		return c.compileGRPC(s, cfg, delta{}, aggregated)
	default:
		// The walk has refused it.
		return nil
	}
}
