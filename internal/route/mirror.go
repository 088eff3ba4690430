package route

import (
	"maps"
	"slices"
	"time"

	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/headeredit"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// Mirror is a compiled request mirror policy.
type Mirror struct {
	cluster, clusterHeader string
	share                  runtimekeys.FractionValue
	dice                   dice
	mutations              headeredit.Mutations
	host                   string
	suffixed               bool
}

// mirrors compiles a level's policies, which take the place of those above it.
func (c *compiler) mirrors(ctx extension.Context, list []*routev3.RouteAction_RequestMirrorPolicy, outer []*Mirror) (mirrors []*Mirror) {
	if len(list) == 0 {
		return outer
	}
	for i, cfg := range list {
		s := ctx.Scope.Field("request_mirror_policies").Index(i)
		if (cfg.GetCluster() == "") == (cfg.GetClusterHeader() == "") {
			s.Fail("the cluster must be named in exactly one way", "set either cluster or cluster_header")
		} else if cfg.GetCluster() != "" && c.validateClusters {
			ctx.Clusters.Require(s.Field("cluster"), cfg.GetCluster())
		}
		checkHost(s.Field("host_rewrite_literal"), cfg.GetHostRewriteLiteral())
		mirrors = append(mirrors, &Mirror{
			cluster:       cfg.GetCluster(),
			clusterHeader: matcher.LowerASCII(cfg.GetClusterHeader()),
			share:         runtimekeys.FractionOr(s, cfg.GetRuntimeFraction(), "", 100),
			dice:          c.mirrorDice,
			mutations:     headeredit.CompileMutations(s.Field("request_headers_mutations"), cfg.GetRequestHeadersMutations()),
			host:          cfg.GetHostRewriteLiteral(),
			suffixed:      !cfg.GetDisableShadowHostSuffixAppend(),
		})
	}
	return mirrors
}

// Cluster returns where to send a copy of req, or "" if req is not one to copy.
func (m *Mirror) Cluster(req *message.Request) string {
	switch {
	case !m.share.Load().Includes(m.dice.roll(req)):
		return ""
	case m.clusterHeader != "":
		return firstValue(req, m.clusterHeader)
	}
	return m.cluster
}

// Copy returns req without its body and its credentials, as a request that may outlive it.
// The copy has no route, since a route's filter settings are meant for its own cluster.
func (m *Mirror) Copy(req *message.Request) *message.Request {
	info := req.Info.Clone()
	info.Start, info.State = time.Now(), slices.DeleteFunc(slices.Clone(info.State), func(e message.StateEntry) bool { return e.Secret })
	info.RequestEnded.Store(false)
	mirrored := &message.Request{
		Method:        req.Method,
		Scheme:        req.Scheme,
		Authority:     req.Authority,
		Path:          req.Path,
		Header:        req.Header.Clone(),
		ContentLength: req.ContentLength,
		Info:          info,
	}
	mirrored.Header.DropCredentials()
	m.mutations.Apply(&mirrored.Header, format.Input{Request: mirrored, Info: info})
	info.Route, info.Preferred, info.Trace, info.Upstream = nil, nil, nil, message.UpstreamInfo{}
	maps.DeleteFunc(info.Metadata, func(namespace string, _ *structpb.Struct) bool { return namespace != balancerNamespace })
	if m.host != "" {
		mirrored.Authority = m.host
	} else if m.suffixed {
		host, port := splitPort(req.Authority)
		mirrored.Authority = host + "-shadow" + port
	}
	return mirrored
}
