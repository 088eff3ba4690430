package extproc

import (
	"slices"

	filterv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/ext_proc/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/controlplane"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/route"
)

// settings are what a route may change.
type settings struct {
	server       server
	callMetadata controlplane.RequestMetadata
	mode         mode
	failOpen     bool
	// These are namespaces of metadata.
	forwarded, forwardedOfCluster, accepted []string
}

// takeNamespaces replaces each list that cfg has.
func (s *settings) takeNamespaces(cfg *filterv3.MetadataOptions) {
	if list := cfg.GetForwardingNamespaces(); list != nil {
		s.forwarded = list.GetUntyped()
	}
	if list := cfg.GetClusterMetadataForwardingNamespaces(); list != nil {
		s.forwardedOfCluster = list.GetUntyped()
	}
	if list := cfg.GetReceivingNamespaces(); list != nil {
		s.accepted = list.GetUntyped()
	}
}

// overrides are one level of a route's configuration.
type overrides struct {
	disabled bool
	cfg      *filterv3.ExtProcOverrides
	// server is nil unless cfg has one.
	server       server
	callMetadata controlplane.RequestMetadata
	mode         mode
}

func (*overrides) IsFilterConfig() {}

func compileOverrides(ctx extension.Context, perRoute *filterv3.ExtProcPerRoute) message.FilterConfig {
	cfg, at := perRoute.GetOverrides(), ctx.Field("overrides")
	o := &overrides{
		disabled:     perRoute.GetDisabled(),
		cfg:          cfg,
		callMetadata: controlplane.CompileRequestMetadata(at.Scope.Field("grpc_initial_metadata"), cfg.GetGrpcInitialMetadata()),
		mode:         compileMode(at.Scope.Field("processing_mode"), cfg.GetProcessingMode()),
	}
	if service := cfg.GetGrpcService(); service != nil {
		o.server = compileGRPCServer(at.Field("grpc_service"), service)
	}
	return o
}

// settingsFor merges the levels field by field. A route that disables the filter gets a mode that sends nothing.
func (f *filter) settingsFor(req *message.Request) settings {
	s, disabled := f.own, false
	for _, config := range route.FilterConfigs(req.Info.Route, f.name) {
		level, ok := config.(*overrides)
		if !ok {
			continue
		}
		if disabled = level.disabled; disabled {
			s.mode = f.own.mode
		} else if level.cfg.GetProcessingMode() != nil {
			s.mode = level.mode
		}
		if level.server != nil {
			s.server = level.server
		}
		s.callMetadata = slices.Concat(s.callMetadata, level.callMetadata)
		s.failOpen = compile.Bool(level.cfg.GetFailureModeAllow(), s.failOpen)
		s.takeNamespaces(level.cfg.GetMetadataOptions())
	}
	if disabled {
		s.mode = mode{}
	}
	return s
}
