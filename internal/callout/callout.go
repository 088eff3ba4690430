// Package callout holds what the filters share that show a request to an external server.
// Whatever it makes of a request is free of injected credentials.
package callout

import (
	"context"
	"slices"
	"strings"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/controlplane"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// GRPC is a server that is called on behalf of requests or connections.
type GRPC struct {
	grpc.ClientConnInterface
	metadata controlplane.RequestMetadata
}

// CompileGRPC compiles the GrpcService at ctx.
func CompileGRPC(ctx extension.Context, cfg *corev3.GrpcService) *GRPC {
	service, varying := ctx.Callouts.GRPCForRequests(ctx.Scope, cfg)
	if service == nil {
		return &GRPC{}
	}
	return &GRPC{service.Conn(), varying}
}

// Context returns ctx with the metadata of a call for req: its trace, the service's own, and then more.
func (g *GRPC) Context(ctx context.Context, req *message.Request, more controlplane.RequestMetadata) context.Context {
	if req.Info.Trace == nil && len(g.metadata)+len(more) == 0 {
		return ctx
	}
	md := metadata.MD{}
	if req.Info.Trace != nil {
		var trace message.Header
		req.Info.Trace.Propagate(&trace)
		for _, field := range trace.Fields() {
			md.Append(field.Name, controlplane.Printable(field.Value))
		}
	}
	Show(req, func(in format.Input) {
		g.metadata.Set(md, in)
		more.Set(md, in)
	})
	return metadata.NewOutgoingContext(ctx, md)
}

// Show lets evaluate see req without its injected credentials, or filter state that was made from one.
func Show(req *message.Request, evaluate func(format.Input)) {
	info, shown := req.Info, req
	if slices.ContainsFunc(req.Header.Fields(), isCredential) {
		shown = &message.Request{
			Method: req.Method, Scheme: req.Scheme, Authority: req.Authority, Path: req.Path, Upgrade: req.Upgrade,
			Header: req.Header.Clone(), ContentLength: req.ContentLength, Info: info,
		}
		shown.Header.DropCredentials()
	}
	isSecret := func(entry message.StateEntry) bool { return entry.Secret }
	if whole := info.State; slices.ContainsFunc(whole, isSecret) {
		info.State = slices.DeleteFunc(slices.Clone(whole), isSecret)
		defer func() { info.State = whole }()
	}
	evaluate(format.Input{Request: shown, Info: info})
}

// StatusOnError compiles the status_on_error of the filter at s.
func StatusOnError(s compile.Scope, cfg *typev3.HttpStatus, fallback int) int {
	if cfg == nil {
		return fallback
	}
	if cfg.GetCode() < 200 {
		s.Field("status_on_error").Fail("this is not the status of a final response", "set a code of 200 or more")
	}
	return int(cfg.GetCode())
}

// SplitURI returns the authority and the path of an HttpUri's uri, which need not have a scheme.
func SplitURI(uri string) (authority, path string) {
	if _, rest, found := strings.Cut(uri, "://"); found {
		uri = rest
	}
	authority, path, _ = strings.Cut(uri, "/")
	return authority, "/" + path
}

// Within bounds a call. As in Envoy, a timeout of zero is none.
func Within(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	if timeout <= 0 {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, timeout)
}
