// Package xds subscribes to resources of any type from an Envoy ConfigSource.
//
// A [Subscription] holds what every protocol shares: decoding, versions, times to live
// and statistics. A transport only moves updates to it and verdicts back.
package xds

import (
	"context"
	"log/slog"
	"slices"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/filewatch"
	"github.com/sendling/sendling/internal/message"
)

// Clusters carries calls to management servers.
type Clusters interface {
	// Require fails s unless the configuration defines the cluster.
	Require(s compile.Scope, name string)
	// Handler sends requests to the cluster.
	Handler(name string) message.Handler
}

// Options are what a [Client] needs of its proxy.
type Options struct {
	Log      *slog.Logger
	Node     *corev3.Node
	Clusters Clusters
	Files    *filewatch.Watcher
}

// Client makes the subscriptions of one proxy.
type Client struct {
	opts Options
}

// NewClient returns a client, which does nothing until a subscription runs.
func NewClient(opts Options) *Client {
	if opts.Node != nil {
		opts.Node = proto.CloneOf(opts.Node)
		// Servers send a time to live only to a client that announces these. The protocol's
		// documents spell the last one both ways.
		for _, feature := range []string{"supports-resource-ttl", "resource-in-sotw", "supports-resource-in-sotw"} {
			if feature = "xds.config." + feature; !slices.Contains(opts.Node.ClientFeatures, feature) {
				opts.Node.ClientFeatures = append(opts.Node.ClientFeatures, feature)
			}
		}
	}
	return &Client{opts: opts}
}

// Source is a compiled ConfigSource.
type Source struct {
	// Key is equal for sources that give the same resources in the same way.
	Key string
	// FetchTimeout is how long to wait for the first answer. Zero is forever.
	FetchTimeout time.Duration

	log       *slog.Logger
	transport transport
}

// transport is one way of getting resources.
type transport interface {
	// String says where they come from.
	String() string
	// prepare does for sub whatever can be done while compiling. The function that it
	// returns feeds sub until ctx ends, or is nil after a problem at s, the ConfigSource's position.
	prepare(s compile.Scope, sub *Subscription) (run func(ctx context.Context))
}

// Compile returns nil if cfg cannot be used, which it reports at s.
func (c *Client) Compile(s compile.Scope, cfg *corev3.ConfigSource) *Source {
	transport := c.compileTransport(s, cfg)
	if transport == nil {
		return nil
	}
	identity := &corev3.ConfigSource{ConfigSourceSpecifier: cfg.GetConfigSourceSpecifier()}
	key, err := proto.MarshalOptions{Deterministic: true}.Marshal(identity)
	if err != nil {
		s.Fail(err.Error(), "write its text in UTF-8")
		return nil
	}
	const defaultFetchTimeout = 15 * time.Second
	return &Source{
		Key:          string(key),
		FetchTimeout: compile.Duration(cfg.GetInitialFetchTimeout(), defaultFetchTimeout),
		log:          c.opts.Log,
		transport:    transport,
	}
}

func (c *Client) compileTransport(s compile.Scope, cfg *corev3.ConfigSource) transport {
	switch specifier := cfg.GetConfigSourceSpecifier().(type) {
	case *corev3.ConfigSource_Path:
		return &fileTransport{files: c.opts.Files, field: "path", config: &corev3.PathConfigSource{Path: specifier.Path}}
	case *corev3.ConfigSource_PathConfigSource:
		return &fileTransport{files: c.opts.Files, field: "path_config_source", config: specifier.PathConfigSource}
	case *corev3.ConfigSource_ApiConfigSource:
		if api := specifier.ApiConfigSource; api.GetApiType() == corev3.ApiConfigSource_GRPC {
			return c.compileSotW(s.Field("api_config_source"), api)
		}
	}
	// The walk has refused any other source, and a missing one.
	return nil
}

// String says where the resources come from, as in `cluster "spire"`.
func (s *Source) String() string { return s.transport.String() }
